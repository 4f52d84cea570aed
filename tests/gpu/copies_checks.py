"""A program for test_copies.py. It prints the name of each check that passes."""

import ctypes
import gc
import traceback
from unittest import mock

MIB = 2**20
torch = torch_cuda = gpu_memory = None


def saved_bytes(copies, tensor):
    storage = tensor.untyped_storage()
    address = copies.find(storage.data_ptr(), storage.nbytes())
    return address and ctypes.string_at(address, storage.nbytes())


def is_saved(copies, tensor):
    host = tensor.cpu()
    return saved_bytes(copies, tensor) == ctypes.string_at(host.data_ptr(), host.untyped_storage().nbytes())


def transferred(copies, limit=None):
    """The bytes that an update reads from the device."""
    with mock.patch.object(torch_cuda, "read", wraps=torch_cuda.read) as read:
        assert copies.update(limit, check_again=False) is None
    return sum(call.args[0].size for call in read.call_args_list)


def floats(mebibytes):
    return torch.rand(mebibytes * MIB // 4, device="cuda")


def with_room(size):
    ceiling = mock.Mock(margin=0, room=lambda: size)
    return mock.patch.object(gpu_memory.Ceiling, "find", return_value=ceiling)


def check_only_the_changed_pieces_are_read_again(copies):
    large, small = floats(24), [torch.rand(n + 1, device="cuda") for n in range(50)]
    assert transferred(copies) >= 24 * MIB
    assert transferred(copies) == 0
    large[-1] = 2
    assert 0 < transferred(copies) <= torch_cuda.PIECE
    assert all(is_saved(copies, tensor) for tensor in (large, *small))


def check_a_swap_and_a_change_of_signs_are_seen(copies):
    large = floats(8)
    transferred(copies)
    large[:4] = large[:4].flip(0)
    transferred(copies)
    assert is_saved(copies, large)
    large.neg_()
    transferred(copies)
    assert is_saved(copies, large)


def check_a_new_tensor_at_an_old_address_is_read(copies):
    first = floats(12)
    address = first.data_ptr()
    transferred(copies)
    del first
    second = floats(12)
    assert second.data_ptr() == address
    transferred(copies)
    assert is_saved(copies, second)


def check_over_the_limit_a_copy_is_kept_only_while_unchanged(copies):
    frozen, trained, small = floats(12), floats(12), torch.rand(5, device="cuda")
    transferred(copies)
    trained += 1
    small += 1
    new = floats(12)
    assert transferred(copies, limit=MIB) < MIB
    assert is_saved(copies, frozen) and is_saved(copies, small)
    assert saved_bytes(copies, trained) is saved_bytes(copies, new) is None


def check_without_room_nothing_stale_is_left(copies):
    frozen, trained = floats(12), floats(12)
    transferred(copies)
    trained += 1
    with with_room(MIB):
        assert copies.update(None, check_again=False) == gpu_memory.Shortage(12 * MIB, MIB)
    assert is_saved(copies, frozen) and saved_bytes(copies, trained) is None


def check_copies_over_the_limit_make_way_when_memory_is_short(copies):
    frozen = floats(12)
    transferred(copies)
    with with_room(4 * MIB):
        transferred(copies, limit=MIB)
    assert saved_bytes(copies, frozen) is None


def check_a_full_device_is_saved_without_checksums(copies):
    large = floats(12)
    transferred(copies)
    large[5] = 2
    with mock.patch.object(torch_cuda, "checksums", side_effect=torch.cuda.OutOfMemoryError):
        transferred(copies)
        assert is_saved(copies, large)
    large[5] = 3
    transferred(copies)
    assert is_saved(copies, large)


def check_what_a_thread_changes_meanwhile_is_dropped(copies):
    still, busy, read = floats(8), floats(8), torch_cuda.read

    def read_beside_a_thread(span, target):
        read(span, target)
        busy.add_(1)

    with mock.patch.object(torch_cuda, "read", read_beside_a_thread):
        copies.update(None, check_again=True)
    assert is_saved(copies, still) and saved_bytes(copies, busy) is None


def check_an_allocator_with_no_list_is_served_by_a_walk(copies):
    weight, odd = floats(8).requires_grad_(), torch.ones(7, dtype=torch.uint8, device="cuda")
    weight.sum().backward()
    refuse = mock.Mock(side_effect=RuntimeError("cudaMallocAsync does not yet support snapshot."))
    with mock.patch.object(torch.cuda, "memory_snapshot", refuse):
        transferred(copies)
        assert transferred(copies) == 0
    assert all(is_saved(copies, tensor) for tensor in (weight, weight.grad, odd))


def check_pinned_memory_is_saved(copies):
    pinned = torch.rand(MIB).pin_memory()
    transferred(copies)
    pinned += 1
    transferred(copies)
    assert is_saved(copies, pinned)


def check_saving_draws_no_random_numbers_and_keeps_no_device_memory(copies):
    def state():
        return (
            torch.cuda.get_rng_state().tolist(),
            torch.get_rng_state().tolist(),
            torch.cuda.memory_allocated(),
        )

    large = floats(8)
    before = state()
    transferred(copies)
    assert state() == before and is_saved(copies, large)


NAMES = [name for name in globals() if name.startswith("check_")]

if __name__ == "__main__":
    import torch

    from ipytriage.compat import torch_cuda
    from ipytriage.kernel import gpu_memory

    for name in NAMES:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            globals()[name](gpu_memory.Copies())
            print(name, flush=True)
        except Exception:
            traceback.print_exc()
