"""A patch that fails leaves the object as it was, or says that it did not."""

FRESH = "%%isolate --backend fresh"


def test_a_failed_patch_is_undone(shared_kernel):
    shared_kernel.ok("""
import collections, os
class Key:
    home = os.getpid()
    def __hash__(self):
        return 1 // (os.getpid() != self.home)
members, ordered = {1, 2}, collections.OrderedDict(a=1, b=2)""")
    result = shared_kernel.ok(
        f"""
        {FRESH}
        members.clear(); members.add(Key()); del ordered['a']; ordered[Key()] = 3
        """
    )
    assert "as it was before the cell" in result.added_text
    assert shared_kernel.evaluate("members, list(ordered.items())") == ({1, 2}, [("a", 1), ("b", 2)])


def test_a_patch_that_cannot_be_undone_is_not_said_to_have_left_the_object_alone(shared_kernel):
    shared_kernel.ok("""
import os
class Pair:
    home = os.getpid()
    def __getstate__(self):
        return [self.first, self.second]
    def __setstate__(self, state):
        self.first = state[0]
        self.second = state[1] // (__import__('os').getpid() != self.home)
pair = Pair()
pair.first = pair.second = 1
pair.handle = (number for number in [1])""")
    shared_kernel.ok(f"{FRESH}\npair.first = pair.second = 2")
    assert [(one["code"], one["names"]) for one in shared_kernel.report()["notices"] if one["names"]] == [
        ("half-updated", ["pair"])
    ]
