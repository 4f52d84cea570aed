"""Reports built by hand, one for each kind of failure."""

from dataclasses import replace

from ipytriage.report import (
    Baseline,
    Device,
    Diagnosis,
    ExceptionInfo,
    Fault,
    Frame,
    GpuUse,
    Library,
    LiveTensor,
    Memory,
    Notice,
    Report,
    Sample,
    Thread,
    Verified,
    Wait,
    Workaround,
)

MIB, GIB = 2**20, 2**30
CELL_FILE = "/tmp/ipykernel_7/123.py"
CELL = """\
edges = torch.tensor(pairs).t()
adjacency = torch.sparse_coo_tensor(edges, weights, (100, 100))
for step in range(3):
    hidden = torch.sparse.mm(adjacency, features)  # one hop
print("done")"""
TEMPLATE = (
    "void at::native::(anonymous namespace)::axpy<float, std::vector<long, std::allocator<long> > >"
    "(long, float const*, c10::ArrayRef<long>) [clone .cold]"
)
CHECKED = "%%isolate\n" + CELL.replace("(100, 100))", "(100, 100), check_invariants=True)")


def native(function, library="/opt/site-packages/torch/lib/libtorch_cpu.so", offset=0x1A2B):
    return Frame("native", function, library=library, offset=offset)


def cell_frame(line=4, **fields):
    source = CELL.split("\n")[line - 1].strip()
    return Frame("python", "<module>", CELL_FILE, line, source, user=True, **fields)


def segfault(**fields):
    frames = (
        native(TEMPLATE),
        native("at::native::addmm_out_sparse_dense_cpu(at::Tensor const&, at::Tensor&)"),
        native("c10::impl::wrap_kernel_functor_unboxed_<F, at::Tensor (at::Tensor const&)>::call(int)"),
        native("at::_ops::addmm::call(at::Tensor const&)"),
        *(native(f"at::native::layer{depth}(at::Tensor const&)") for depth in range(6)),
        native("_PyEval_EvalFrameDefault", "/usr/lib/libpython3.11.so.1.0"),
        cell_frame(locals={"adjacency": "Tensor(100, 100) float32 sparse", "step": "0"}),
    )
    idle = (native("futex_wait", "/lib/libc.so.6"), native("gomp_thread_start", "/lib/libgomp.so.1"))
    workarounds = (
        Workaround(
            "check",
            "Check the indices as the tensor is built",
            CHECKED,
            effect="reveals",
            cost="One pass over the indices.",
        ),
        Workaround("upgrade", "Upgrade torch", shell="pip install -U torch"),
    )
    report = Report(
        outcome="crashed",
        state="rolled-back",
        cell=CELL,
        signal="SIGSEGV",
        cell_file=CELL_FILE,
        cell_offset=1,
        duration=0.4,
        backend="fork",
        fault=Fault(0x7F00DEAD0000, "unmapped"),
        threads=(
            *(Thread(f"omp-{n}", 10, 11 + n, frames=idle, wait=Wait("openmp")) for n in range(3)),
            Thread("MainThread", 10, 10, culprit=True, frames=frames),
        ),
        diagnoses=(
            Diagnosis(
                "sparse-index",
                "segfault",
                "A sparse tensor has an index outside its shape",
                "likely",
                ("The fault is in a sparse matrix product.",),
                workarounds,
                "torch does not check indices unless `check_invariants` is set.",
            ),
        ),
        memory=Memory(tuple(Sample(n / 20, (200 + n * n) * MIB) for n in range(9)), 16 * GIB, "cgroup"),
        environment={"python": "3.11.9", "torch": "2.13.0", "variables": {"OMP_NUM_THREADS": "4"}},
        output=("loading graph",),
        libraries=(Library("/lib/libc.so.6", "ab12"),),
    )
    return replace(report, **fields)


def verified(report):
    first, *rest = report.diagnoses[0].workarounds
    proven = replace(first, verified=Verified(5, 5, "proven"))
    diagnosis = replace(report.diagnoses[0], workarounds=(proven, *rest))
    return replace(report, baseline=Baseline(5, 5), diagnoses=(diagnosis,))


def gpu_out_of_memory(devices=2):
    def use(step, device):
        allocated = (2 + step * (0.1 if device == 0 else 0.02) + step % 5 * 0.2) * GIB
        return GpuUse(int(allocated * 1.1) + 2 * GIB, None, int(allocated), int(allocated * 1.1), GIB)

    samples = tuple(
        Sample(
            step * 3.0,
            (900 + step) * MIB,
            {str(n): use(step, n) for n in range(devices)},
            file=CELL_FILE,
            line=4,
            source="losses.append(loss)",
        )
        for step in range(100)
    )
    memory = Memory(
        samples,
        4 * GIB,
        "cgroup",
        tuple(Device(str(n), "Test GPU", total=16 * GIB) for n in range(devices)),
        tensors=(LiveTensor("hidden", 3 * GIB, "Tensor(4096, 196608) float32"),),
    )
    return segfault(
        outcome="raised",
        signal=None,
        fault=None,
        state="committed",
        duration=298.0,
        memory=memory,
        exception=ExceptionInfo("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB"),
        diagnoses=(Diagnosis("growth", "cuda-oom", "GPU memory grows with every step", "likely"),),
    )


def filled_with(text):
    """A report in which every free string is `text`."""
    mine = Frame(
        "python", text, text, 1, text, user=True, locals={text: text}, context=(text,), context_start=1
    )
    theirs = Frame("native", text, text, 1, library=text, build_id=text)
    workaround = Workaround(text, text, text, text, Verified(1, 0, "failed", text), cost=text)
    sample = Sample(1.0, MIB, {text: GpuUse(MIB)}, file=text, line=1, source=text)
    return Report(
        outcome="crashed",
        cell=f"x\n{text}",
        signal=text,
        message=text,
        minimal_cell=text,
        minimal_needs=(text,),
        exception=ExceptionInfo(text, text, (text,)),
        native_exception=ExceptionInfo(text, text),
        threads=(Thread(text, 1, 1, True, (theirs, mine), wait=Wait(text, text)),),
        diagnoses=(Diagnosis(text, text, text, "likely", (text,), (workaround,), text, text, text),) * 2,
        memory=Memory((sample,), devices=(Device(text, text),), tensors=(LiveTensor(text, 1, text),)),
        environment={text: text, "variables": {text: text}},
        notices=(Notice(text, (text,), text),),
        backend="fork",
        backend_reason=text,
        options=(text,),
        command=(text,),
        fault=Fault(1, text, text),
        output=(text,),
        libraries=(Library(text, text),),
        formats=(text,),
    )
