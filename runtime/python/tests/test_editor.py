"""The language server, driven by Neovim, and the grammar, run by the TextMate tokenizer of the editor babi."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from babi.highlight import Grammars, highlight_line

SOURCE = """dyn M
kernel twice(x: [M, N] bf16, out: mut [M, N] f32) {
    for m in tiles(M by BM) {
        print("\N{GRINNING FACE}"); let doubled = x[m, :] * 2
        out[m, :] = doubled
    }
}
"""
# Neovim's columns are bytes, which it converts for the server.
SCRIPT = """
local seen = {}
local client = vim.lsp.start_client({ cmd = vim.fn.json_decode(vim.g.server) })
vim.lsp.buf_attach_client(0, client)
assert(vim.wait(60000, function() return vim.lsp.get_client_by_id(client).initialized end))
local function ask(method, line, word)
    vim.api.nvim_win_set_cursor(0, { line, (vim.fn.getline(line):find(word, 1, true)) })
    return vim.lsp.buf_request_sync(0, method, vim.lsp.util.make_position_params(0, "utf-16"), 60000)[client].result
end
seen.hover = ask("textDocument/hover", 4, "doubled").contents.value
seen.definition = ask("textDocument/definition", 5, "doubled").range.start
seen.errors = {}
for _, line in ipairs({ "out[m, :] = tl.sum(doubled)", "out[m, :] = doubled.T", "out[m, :] = doubled" }) do
    vim.api.nvim_buf_set_lines(0, 4, 5, true, { line })
    ask("textDocument/hover", 1, "dyn")
    vim.wait(200)
    table.insert(seen.errors, vim.tbl_map(function(it) return { it.lnum, it.message } end, vim.diagnostic.get(0)))
end
vim.fn.writefile({ vim.fn.json_encode(seen) }, "seen.json")
"""


@pytest.mark.skipif(not shutil.which("nvim"), reason="needs Neovim")
def test_errors_types_and_definitions(tmp_path):
    (tmp_path / "twice.tile").write_bytes(SOURCE.replace("\n", "\r\n").encode())
    (tmp_path / "drive.lua").write_text(SCRIPT)
    server = f"let g:server = '{json.dumps([sys.executable, '-m', 'tilewright', 'lsp'])}'"
    words = [
        "nvim",
        "--headless",
        "--clean",
        "-n",
        "twice.tile",
        "-c",
        server,
        "-c",
        "luafile drive.lua",
        "-c",
        "qall!",
    ]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert (tmp_path / "seen.json").exists(), done.stderr
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["hover"] == "[BM, N] f32"
    assert seen["definition"] == {"line": 3, "character": 25}
    [(line, foreign)], [(_, shape)], mended = seen["errors"]
    assert line == 4 and "write `sum` alone" in foreign and "[N, BM]" in shape and not mended


def test_the_grammar_scopes_each_kind_of_token(tmp_path):
    shutil.copy(Path(__file__).parents[3] / "editors/tile.tmLanguage.json", tmp_path / "source.tile.json")
    compiler = Grammars(str(tmp_path)).compiler_for_file("twice.tile", "")
    lines = [
        "kernel iffy(x: mut [ROWS, 0x10] e4m3fnuz) { // if 1\n",
        'for k in range(1..2.5e-3 by BK) { print("a // b", true) }\n',
    ]
    scopes, state = {}, compiler.root_state
    for line in lines:
        state, regions = highlight_line(compiler, state, line, first_line=False)
        scopes.update({line[it.start : it.end].strip(): it.scope[-1].removesuffix(".tile") for it in regions})
    wanted = {
        "storage.type.function": ["kernel"],
        "entity.name.function": ["iffy"],
        "storage.modifier": ["mut"],
        "variable.other.constant": ["ROWS", "BK"],
        "constant.numeric": ["0x10", "1", "2.5e-3"],
        "support.type": ["e4m3fnuz"],
        "comment.line.double-slash": ["// if 1"],
        "keyword.control": ["for", "in", "range", "by"],
        "keyword.operator": [".."],
        "support.function": ["print"],
        "string.quoted.double": ['"a // b"'],
        "constant.language": ["true"],
        "source": ["k"],
    }
    assert {word: scope for scope, words in wanted.items() for word in words}.items() <= scopes.items()
