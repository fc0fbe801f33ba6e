//! `check --model`, on the counting model of `generate.rs`, with experts that add a small term.

use crate::check::Checked;
use crate::drafts::with_perfect_draft;
use crate::generate::counting_model;
use crate::sandbox::Sandbox;
use serde_json::json;

const WEIGHTS: &str = "m/model.safetensors";
const DOWN: &str = "model.layers.0.block_sparse_moe.experts.down_proj";
const FLAGS: &str = "--model m --max-batch 2 --chunk 8 --context 48 --set accuracy.max_tokens=9 --data q.jsonl --baseline b.json --only";

/// Its words are digits, and it counts from the first word of a question up to 6.
fn sandbox() -> Sandbox {
    let sandbox = counting_model();
    let words = ["zero", "one", "two", "three", "four", "five", "six"].iter().zip(0..);
    let digits = words.fold(sandbox.read("m/tokenizer.json"), |text, (word, n)| text.replace(word, &n.to_string()));
    sandbox.write("m/tokenizer.json", digits);
    sandbox.write("m/chat_template.jinja", "{{ messages[0].content[0] }}");
    let scattered = |at: usize, _| ((at * at + 3 * at) % 17) as f32 / 64.0 - 0.125;
    sandbox.edit(WEIGHTS, "model.layers.0.block_sparse_moe.experts.gate_up_proj", |at, old| 4.0 * scattered(at, old));
    sandbox.edit(WEIGHTS, DOWN, scattered);
    let question =
        |n: u32| json!({ "question": format!("{} and {n}?", n % 5), "answer": format!("#### {}", 6 + n / 9) });
    sandbox.write("q.jsonl", (0..12).map(|n| format!("{}\r\n", question(n))).collect::<String>());
    sandbox
}

#[test]
fn fidelity_sees_a_mis_scaled_expert_that_the_score_does_not_and_the_meter_a_nan() {
    let (sandbox, all) = (sandbox(), format!("{FLAGS} ^fidelity|^meter|^accuracy"));
    let first = Checked::run(&sandbox, &all, "FAIL");
    first.has("fidelity", "SKIP", "no baseline").has("accuracy/gsm8k-paired", "SKIP", "no baseline");
    first.has("accuracy/gsm8k", "PASS", "9 of 12").has("meter", "PASS", "finite");
    Checked::run(&sandbox, &format!("{all} --record"), "PASS");
    Checked::run(&sandbox, &all, "PASS").has("fidelity", "PASS", "diverge by 0.0000");

    sandbox.edit(WEIGHTS, DOWN, |at, value| if at < 16 * 8 { 2.0 * value } else { value });
    let scaled = Checked::run(&sandbox, &all, "FAIL");
    scaled.has("fidelity", "FAIL", "diverge").has("accuracy/gsm8k-paired", "PASS", "0 of 12 were lost");

    sandbox.edit(WEIGHTS, DOWN, |at, value| if at == 3 { f32::NAN } else { value });
    Checked::run(&sandbox, &format!("{FLAGS} ^meter"), "FAIL").has("meter", "FAIL", "layer 0");
}

#[test]
fn a_draft_that_is_a_row_late_fails_by_its_baseline_or_its_floor() {
    let sandbox = with_perfect_draft(counting_model());
    let perfect = "--model m --max-batch 2 --chunk 8 --context 48 --baseline b.json --only ^draft --draft d";
    let late = format!("{perfect} --draft-offset 0 --draft-queries 7");
    Checked::run(&sandbox, perfect, "FAIL").has("draft", "SKIP", "no baseline");
    Checked::run(&sandbox, &format!("{late} --record --set draft.accept_length=2"), "FAIL")
        .has("draft", "FAIL", "floor");
    Checked::run(&sandbox, &format!("{perfect} --record"), "PASS");
    Checked::run(&sandbox, perfect, "PASS").has("draft", "PASS", "against the baseline's");
    Checked::run(&sandbox, &format!("{late} --set draft.accept_length=1"), "FAIL").has("draft", "FAIL", "baseline's");
}

#[test]
fn a_bad_model_or_bad_questions_are_refused_before_any_check() {
    let sandbox = sandbox();
    sandbox.refuses(&format!("check {FLAGS} . --memory-share 5"), &["--memory-share is 5"]);
    sandbox.refuses(&format!("check {FLAGS} . --set accuracy.samples=13"), &["only 12 questions"]);
    sandbox.write("q.jsonl", "\u{feff}{\"question\": \"1\", \"answer\": \"#### 6\"}\n\n{\"question\": \"2\"}\n");
    sandbox.refuses(&format!("check {FLAGS} ."), &["q.jsonl:3", "`answer`"]);
    sandbox.write(WEIGHTS, "short");
    sandbox.refuses(&format!("check {FLAGS} ^meter|canary"), &["model.safetensors", "cut short"]);
}
