"""What needs a GPU. Each test is a program of its own, since a process that has used CUDA can't fork a usable one."""

import textwrap

START = """
from support import *

torch.cuda.is_available()  # as many scripts do at import, which rules out CUDA after a fork


class OnTheGpu(Large):
    failing = None

    def __getitem__(self, key):
        row = torch.full((self.size,), float(key), device="cuda")
        index = torch.tensor([self.size if key == self.failing else 0], device="cuda")
        return row + 0 * row[index], key  # an index out of range is a device-side assert, which shows only later


def check(batches, keys):
    assert [key for _, each in batches for key in each.tolist()] == list(keys)
    assert all(rows.is_cuda and bool((rows.cpu() == each.cpu()[:, None]).all()) for rows, each in batches)


if __name__ == "__main__":
"""


def run(program, main):
    main = textwrap.indent(textwrap.dedent(main) + "print('done')\n", "    ")
    started = program(START + main)
    assert (started.finish(), started.out[-5:]) == (0, "done\n"), (
        started.err
    )  # which has warnings, and CUDA's own lines


def test_pinned_batches_stay_whole_under_copies_that_do_not_block(program):
    main = """
        busy, batches = torch.rand(4096, 4096, device="cuda"), []
        for rows, keys in robust(Large(256, 1 << 18), batch_size=4, num_workers=2, pin_memory=True):
            assert rows.is_pinned() and keys.is_pinned()
            busy @ busy  # so that each copy is still queued when its batch is dropped
            batches.append((rows.cuda(non_blocking=True), keys))
        check(batches, range(256))
    """
    run(program, main)


def test_workers_are_replaced_after_cuda_is_initialised(program):
    main = """
        torch.zeros(1, device="cuda")
        options = {"batch_size": 4, "num_workers": 2}
        expected = clean_run(Samples(200), **options)
        loader = robust(Samples(200), pin_memory=True, **options)
        assert_same(with_kills(loader, [3, 20]), expected)
    """
    run(program, main)


def test_spawned_workers_use_cuda_and_their_batches_outlive_them(program):
    main = """
        loader = robust(OnTheGpu(80), batch_size=4, num_workers=2, multiprocessing_context="spawn")
        check(with_kills(loader, [3, 8]), range(80))
        assert not loader.health.quarantine
    """
    run(program, main)


def test_a_device_side_assert_costs_one_sample(program):
    main = """
        dataset = OnTheGpu(24)
        dataset.failing = 9
        loader = robust(dataset, batch_size=4, num_workers=1, multiprocessing_context="spawn", on_error="skip")
        check(list(loader), (key for key in range(24) if key != 9))
        assert reasons(loader) == {9: "crash"}
    """
    run(program, main)


def test_lockstep_beside_nccl(program, tmp_path):
    main = f"""
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("nccl", "file://{tmp_path}/store", rank=0, world_size=1)
        total = torch.zeros((), device="cuda")
        dataset = Samples(40, {{7: fail}})
        for keys, _ in robust(dataset, batch_size=4, num_workers=2, pin_memory=True, on_error="skip", lockstep=True):
            total += keys.cuda(non_blocking=True).sum()
            torch.distributed.all_reduce(total)
        assert total.item() == sum(range(40)) - 7
        torch.distributed.destroy_process_group()
    """
    run(program, main)
