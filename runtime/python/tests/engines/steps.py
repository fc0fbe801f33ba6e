"""What the cases of every engine share. `ENGINE` in the environment names the engine."""

import importlib
import os
from unittest import mock

import torch
from checkpoints import Checkpoint
from support import assert_close

rig = importlib.import_module(f"{os.environ['ENGINE']}_rig")
rig.start()
TOKENS = 7


def checkpoint(kind="bf16", config=None, seed=0, **sizes):
    """`config` changes fields of its `quantization_config`."""
    torch.manual_seed(seed)
    made = Checkpoint(kind, rig.packers, **sizes)
    made.config = made.config | config if config else made.config
    return made


def loaded(checkpoint, **options):
    built = rig.Built(checkpoint, **options)
    built.load(checkpoint)
    # A layer that is left would go on to the engine's repacking, whose error would hide the reason.
    with mock.patch.object(type(built.layer.quant_method), "process_weights_after_loading"):
        built.finish_loading()
    return built


def assert_runs(built, checkpoint, scale=1, **part):
    assert hasattr(built.layer, "tilewright")
    inputs = checkpoint.inputs(TOKENS)
    assert_close(built(**inputs), scale * checkpoint.expected(inputs, **part), checkpoint.limit)


def assert_left(built, log, reason):
    """The engine must get to repack the layer, with its parameters as they were. Its own repacking needs a GPU."""
    layer, kind = built.layer, type(built.layer.quant_method)
    before = {name: (it, it.data.view(torch.uint8).clone()) for name, it in layer.named_parameters()}
    with mock.patch.object(kind, "process_weights_after_loading") as repack:
        built.finish_loading()
    repack.assert_called_once_with(layer)
    assert type(layer.quant_method) is kind and not hasattr(layer, "tilewright")
    for name, (parameter, content) in before.items():
        assert getattr(layer, name) is parameter and torch.equal(parameter.data.view(torch.uint8), content)
    [message] = log
    assert message.startswith("Tilewright leaves") and reason in message
