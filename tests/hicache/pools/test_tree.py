import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spillover.hicache.names import pack_tokens
from spillover.hicache.pools.tree import Page, RadixTree

pytestmark = pytest.mark.quick

pages = st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=4).map(tuple)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(pages, st.booleans(), max_size=30), pages)
def test_the_closest_child_is_the_best_that_holds_kv(children, wanted):
    tree = RadixTree()
    root = tree.root(b"seed")
    for tokens, has_kv in children.items():
        tree.child(root, pack_tokens(tokens)).device = Page(0) if has_kv else None
    shared = [n for tokens in children if children[tokens] for n in range(len(wanted) + 1) if tokens[:n] == wanted[:n]]
    best = max(shared, default=0)
    node, length = tree.closest_child(root, pack_tokens(wanted))
    assert length == best
    assert node.tokens.startswith(pack_tokens(wanted[:best])) if best else node is None


def test_holes_stay_only_while_something_below_needs_them():
    tree = RadixTree()
    first = tree.child(tree.root(b"seed"), pack_tokens([1]))
    second = tree.child(first, pack_tokens([2]))
    third = tree.child(second, pack_tokens([3]))
    tree.pin(third)
    second.host = Page(0)
    tree.unpin(third)
    assert (first.children, second.children) == ([second], [])
    second.host = None
    tree.prune(second)
    assert not tree.roots
