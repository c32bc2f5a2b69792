import multiprocessing
import os
import signal
import textwrap

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

# The fault is injected at the first call of a function: between two chunks, or while the output is written.
PROGRAM = textwrap.dedent(
    """
    import os, resource, signal, sys
    from itp.cli import main
    from itp.files import limits
    from itp.files.chunked.writers import Spool

    def inject_fault(*args):
        setattr(owner, name, original)
        if fault == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        else:
            os.kill(os.getpid(), fault)
        return original(*args)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    limits.IN_MEMORY_BYTES = limits.CHUNK_BYTES = 9000
    owner, name = (Spool, "read_part") if fault == "full" else (os, "fsync")
    if phase == "midway":
        owner, name = Spool, "add_part"
    original = getattr(owner, name)
    setattr(owner, name, inject_fault)
    sys.stderr = open(os.devnull, "w")
    sys.exit(main(arguments))
    """
)


@pytest.fixture(scope="module")
def forkserver_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["itp.cli", "itp.streaming.fill", "itp.streaming.verify", "lightgbm"])
    return context


@pytest.mark.parametrize(("fault", "status"), [(signal.SIGINT, 130), (getattr(signal, "SIGKILL", 9), -9), ("full", 3)])
@pytest.mark.parametrize("phase", ["midway", "writing"])
@pytest.mark.parametrize("name", ["data.csv", "sales"])
def test_interruption_leaves_input_and_existing_output_intact(
    forkserver_context, dataset_directory, dirty_sales, model_path, read_tree, name, phase, fault, status
):
    root = dataset_directory.parent
    dirty_sales.to_csv(root / "data.csv", index=False)
    (root / "earlier.csv").write_text("edited by hand")
    before, output = read_tree(root), root / ("earlier.csv" if name == "data.csv" else name)
    arguments = ["fill", str(root / name), "--model", str(model_path), "-o", str(output)]
    process = forkserver_context.Process(
        target=exec, args=(PROGRAM, {"arguments": arguments, "phase": phase, "fault": fault})
    )
    process.start()
    process.join()
    after = read_tree(root)
    if (phase, status) == ("writing", -9):  # only this case leaves a hidden temporary file
        after = {name: data for name, data in after.items() if not name.startswith(".")}
    assert (process.exitcode, after) == (status, before)
