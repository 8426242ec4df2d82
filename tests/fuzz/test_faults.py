"""The kinds of fault that fuzzing has found, each with a small input."""

import argparse
import importlib
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch

from nodewise.cli.importing import show_import
from nodewise.data.indexed_dataset import write_index
from nodewise.data.readers.megatron_pair import MegatronPair
from nodewise.data.readers.parts import Part
from nodewise.errors import UserError
from nodewise.models.checkpoints.torch_archive import Pickles, tensors_in
from tests.fuzz import pickles
from tests.fuzz.outcome import TARGETS, outcome
from tests.fuzz.pickles import pickle_in, saved, with_pickle


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_reads_its_seeds_and_stands_a_change_to_each(name, tmp_path):
    target = importlib.import_module(f"tests.fuzz.{name}").Target(tmp_path)
    for number, seed in enumerate(target.seeds):
        assert outcome(target, seed) == "read"
        outcome(target, target.mutated(seed, random.Random(number)))


def test_a_script_refused_when_its_arguments_are_handed_on_is_named(tmp_path):
    (script := tmp_path / "job.sh").write_text(
        "torchrun pretrain_gpt.py --micro-batch-size 1 --seq-length 8 --odd 7 --odd.part 1"
    )
    with pytest.raises(UserError, match=r"job\.sh: line 1: --odd\.part clashes"):
        show_import(script, [], [], "megatron-lm", as_json=False)


def _pair(folder, documents):
    write_index(folder / "x.idx", np.uint8, np.array([1, 1, 1, 1]), np.array(documents))
    (folder / "x.bin").write_bytes(bytes(4))
    return folder / "x.bin"


@pytest.mark.parametrize("parts", [1, 2, 4])
@pytest.mark.parametrize("documents", [[0, 3, 1, 4], [0, 2, 9], [-1, 2, 4], [0, 2**40, 2, 3, 4]])
def test_an_indexs_documents_must_be_in_order_and_within_it(documents, parts, tmp_path):
    pair = MegatronPair(_pair(tmp_path, documents))
    with pytest.raises(UserError, match="list of documents is damaged"):
        for number in range(parts):
            list(pair.rows(Part(number, parts)))


def test_a_part_of_an_index_does_not_build_on_a_damaged_offset_before_it(tmp_path):
    path = _pair(tmp_path, [0, 4])
    np.memmap(tmp_path / "x.idx", "<i8", "r+", 34 + 4 * 4, (4,))[1] = 2**63 - 1
    with pytest.raises(UserError, match="sequence 1: the index is damaged"):
        list(MegatronPair(path).rows(Part(1, 2)))


@pytest.mark.parametrize(
    "content",
    [
        pickle.NONE + pickle.LONG_BINPUT + (2**23).to_bytes(4, "little"),
        pickle.BINBYTES + (2**27).to_bytes(4, "little"),
        *(
            opcode + (2**27).to_bytes(8, "little")
            for opcode in (pickle.BINUNICODE8, pickle.BYTEARRAY8, pickle.FRAME)
        ),
    ],
    ids=["memo", "bytes", "text", "bytearray", "frame"],
)
@pytest.mark.parametrize("read", [Pickles().plain, Pickles().saved], ids=["plain", "saved"])
def test_a_damaged_number_in_a_pickle_takes_no_memory(read, content, tmp_path):
    (path := tmp_path / "x.pt").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="cut short"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def _replaced(content, old, new):
    """The first number `old` of a pickle becomes any value."""
    written = pickle.BININT1 + bytes([old])
    assert written in content
    return content.replace(written, pickle.dumps(new, 2)[2:-1], 1)


@pytest.mark.parametrize(
    ("old", "new"), [(7, -1), (7, 0.5), (3, -3), (3, 3.0), (5, -5), (5, 2**64)], ids=str
)
def test_a_tensors_offset_shape_and_stride_are_whole_numbers(old, new, tmp_path):
    archive = saved(torch.zeros(99).as_strided([3], [5], 7))
    (path := tmp_path / "x.pt").write_bytes(
        with_pickle(archive, _replaced(pickle_in(archive), old, new))
    )
    with pytest.raises(UserError, match="is not a torch file"):
        Pickles().saved(path)


def test_a_wrong_length_in_an_old_bin_does_not_shift_the_later_tensors(tmp_path):
    state = {"a": torch.zeros(9)[:2], "b": torch.ones(9)[:2]}
    content = saved(state, _use_new_zipfile_serialization=False)
    (path := tmp_path / "x.bin").write_bytes(_replaced(_replaced(content, 9, 8), 9, 8))
    with pytest.raises(UserError, match="another length than is listed"):
        Pickles().saved(path)


def test_a_state_dict_with_a_key_that_has_no_name_is_refused(tmp_path):
    (path := tmp_path / "x.pt").write_bytes(saved({10**5000: torch.zeros(1)}))
    with pytest.raises(UserError, match="is not a torch file"):
        tensors_in(Pickles().saved(path), path)


@pytest.fixture
def target(tmp_path):
    return pickles.Target(tmp_path)


def _read(target, case, content):
    target.read(bytes([case]) + content)


def test_a_view_may_not_stand_for_endless_experts(target):
    experts = torch.zeros(1).expand(2**40, 4, 2)
    with pytest.raises(UserError, match=f"holds {2**40} experts, but config.json has 2"):
        _read(target, pickles.ARCHIVE, saved({"model.layers.0.mlp.experts.down_proj": experts}))


@pytest.mark.parametrize(
    ("key", "corner", "sizes", "message"),
    [
        # The volumes add up in the first two.
        ("final_layernorm", [1], [2], "lacks part of"),
        ("final_layernorm", [3], [2], "lacks part of"),
        ("final_layernorm", [-2], [2], "out of range"),
        ("linear_fc2", [0, 0, 1], [2**40, 4, 1], f"{2**40} layers"),
    ],
)
def test_chunks_must_cover_their_tensor_once(key, corner, sizes, message, target):
    metadata = pickle.loads(target.seeds[pickles.METADATA][1:])
    name, entry = next(item for item in metadata.state_dict_metadata.items() if key in item[0])
    chunk = entry.chunks[1]
    index = next(n for n in metadata.storage_data if (n.fqn, n.offset) == (name, chunk.offsets))
    vars(index)["offset"], chunk.offsets, chunk.sizes = tuple(corner), corner, sizes
    with pytest.raises(UserError, match=message):
        _read(target, pickles.METADATA, pickle.dumps(metadata))


@pytest.mark.parametrize(
    "setting", [{"vocab_size": ()}, {"window_size": {1}}, {"moe_router_load_balancing_type": 1}]
)
def test_a_setting_of_another_type_is_refused(setting, target):
    with pytest.raises(UserError, match="holds a value that Megatron would not have saved"):
        _read(target, pickles.COMMON, pickle_in(saved({"args": argparse.Namespace(**setting)})))


@pytest.mark.parametrize("sizes", [(2**62, "a"), ([1], 2**62), (2, float("inf")), (-2, 1)], ids=str)
def test_the_sizes_that_pad_a_vocabulary_are_whole_numbers(sizes, target):
    """Python multiplies a text or a list by repeating it."""
    keys = ("make_vocab_size_divisible_by", "tensor_model_parallel_size")
    state = {"args": dict(zip(keys, sizes, strict=True))}
    with pytest.raises(UserError, match="holds a value that Megatron would not have saved"):
        _read(target, pickles.COMMON, pickle_in(saved(state)))


def test_a_layer_spec_that_cannot_be_printed_is_refused(target):
    with pytest.raises(UserError, match="holds a value that Megatron would not have saved"):
        _read(target, pickles.COMMON, pickle_in(saved({"args": {"spec": 10**5000}})))


def test_a_huge_layout_is_not_listed(target):
    state = {"args": {"tensor_model_parallel_size": 2**40}}
    with pytest.raises(UserError, match="lacks mp_rank_01"):
        _read(target, pickles.RANK, pickle_in(saved(state)))
