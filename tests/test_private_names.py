"""Flower and PyTorch are used through names that they do not promise to keep."""

import ast
import importlib
import pkgutil
from pathlib import Path

import pytest

import fedkeel

SOURCES = [ast.parse(path.read_bytes()) for path in Path(fedkeel.__file__).parent.rglob("*.py")]


def names_used(library):
    """Each dotted name that the package imports from `library`, or reaches from such an import."""
    for tree in SOURCES:
        imported = {library: library}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == library:
                imported |= {name.asname or name.name: f"{node.module}.{name.name}" for name in node.names}
        yield from imported.values()
        for node in ast.walk(tree):
            path = []
            while isinstance(node, ast.Attribute):
                node, path = node.value, [node.attr, *path]
            if path and isinstance(node, ast.Name) and node.id in imported:
                yield ".".join([imported[node.id], *path])


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


@pytest.mark.parametrize("library", ["flwr", "torch"])
def test_every_name_that_the_package_uses_exists(library):
    if library == "flwr":
        importlib.import_module("fedkeel.deploy.flower")
    used = set(names_used(library))
    assert len(used) > 30
    assert sorted(name for name in used if not exists(name)) == []


def test_pytorchs_private_attributes_mean_what_they_are_taken_to():
    import torch

    layer = torch.nn.Linear(1, 1)
    weight, before = layer.weight, layer.weight._version
    assert not any([weight._backward_hooks, weight._post_accumulate_grad_hooks, layer._forward_pre_hooks])
    weight.register_hook(print)
    weight.register_post_accumulate_grad_hook(print)
    layer.register_forward_pre_hook(print)
    weight.detach().add_(1)
    assert all([weight._backward_hooks, weight._post_accumulate_grad_hooks, layer._forward_pre_hooks])
    assert weight._version > before


def test_a_message_in_parts_has_the_form_that_flower_reads():
    importlib.import_module("fedkeel.deploy.flower")
    from flwr.app import Message, Metadata
    from flwr.app.message import make_message
    from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

    from fedkeel.deploy.flower.messages import Upload, to_content
    from fedkeel.exchange.pieces import Pieces

    metadata = Metadata(1, "", 1, 2, "", "", 1.0, 1.0, "query")
    upload = Upload([make_message(metadata, to_content(Pieces(b"ab", b"c")))])
    assert upload.stubs[0].metadata.message_id == upload.trees[0].object_id
    contents = {name: part.deflate() for name, part in upload._objects.items()}
    message = inflate_object_from_contents(upload.trees[0].object_id, contents)
    assert (type(message), message.content["0"]["bytes"]) == (Message, b"abc")
