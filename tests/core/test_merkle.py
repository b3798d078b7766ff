import json
from base64 import b64decode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepseal.core import merkle


def cases(data, name):
    found = [json.loads(line) for line in (data / "vectors" / name).read_text().splitlines()]
    assert len(found) == 98
    return [(case, [b64decode(each or "") for each in case["proof"] or []]) for case in found]


def test_roots_match_the_published_vectors(data):
    vectors = json.loads((data / "vectors/tree.json").read_text())
    frontier = merkle.Frontier()
    roots = [frontier.root().hex()]
    for leaf in vectors["leaves_hex"]:
        frontier.extend([merkle.leaf_hash(bytes.fromhex(leaf))])
        roots.append(frontier.root().hex())
    assert roots == vectors["root_hex_by_size"]


def test_inclusion_proofs_match_the_published_vectors(data):
    for case, proof in cases(data, "inclusion.jsonl"):
        root = merkle.root_from_proof(b64decode(case["leafHash"] or ""), case["leafIdx"], case["treeSize"], proof)
        assert (root != b64decode(case["root"] or "")) == case["wantErr"], case["file"]


def test_consistency_proofs_match_the_published_vectors(data):
    for case, proof in cases(data, "consistency.jsonl"):
        old, new = b64decode(case["root1"] or ""), b64decode(case["root2"] or "")
        assert merkle.is_consistent(case["size1"], old, case["size2"], new, proof) != case["wantErr"], case["file"]


def root_by_definition(leaves):
    if len(leaves) == 1:
        return leaves[0]
    middle = max(2**power for power in range(16) if 2**power < len(leaves))
    return merkle.node_hash(root_by_definition(leaves[:middle]), root_by_definition(leaves[middle:]))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.data())
def test_a_tree_grown_in_any_batches_proves_any_leaf_and_any_prefix(batch_sizes, data):
    leaves = [merkle.leaf_hash(b"%d" % number) for number in range(sum(batch_sizes))]
    frontier, nodes = merkle.Frontier(), []
    for count in batch_sizes:
        nodes += frontier.extend(leaves[frontier.size : frontier.size + count])
    size, root = len(leaves), root_by_definition(leaves)
    assert (frontier.root(), len(nodes)) == (root, merkle.node_count(size))

    def node(level, index):
        return nodes[merkle.node_position(level, index)]

    index = data.draw(st.integers(0, size - 1))
    proof = merkle.inclusion_proof(node, index, size)
    assert merkle.root_from_proof(leaves[index], index, size, proof) == root
    assert merkle.root_from_proof(merkle.leaf_hash(b"other"), index, size, proof) != root

    old_root, proof = root_by_definition(leaves[: index + 1]), merkle.consistency_proof(node, index + 1, size)
    assert merkle.is_consistent(index + 1, old_root, size, root, proof)
    assert not merkle.is_consistent(index + 1, merkle.leaf_hash(b"other"), size, root, proof)


@pytest.mark.parametrize("index", [-1, 1])
def test_an_index_outside_the_tree_proves_nothing(index):
    assert merkle.root_from_proof(merkle.leaf_hash(b""), index, 1, []) is None
