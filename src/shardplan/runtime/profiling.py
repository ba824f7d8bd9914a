"""Records ONNX Runtime's profile and memory statistics with settings that make them usable."""

from pathlib import Path

import onnxruntime as ort

from shardplan.formats.arrays import Arrays
from shardplan.formats.files import staged
from shardplan.formats.onnx.session import OrtSession

STATS, PROFILE = "stats.csv", "profile.json"


def record(model: Path, inputs: Arrays, folder: Path, runs: int, threads: int) -> None:
    """Uses two sessions, because the settings that statistics need would distort the times."""
    with staged(folder) as scratch:
        options = ort.SessionOptions()
        options.enable_mem_pattern = False  # It makes activations count twice.
        options.add_session_config_entry("session.disable_prepacking", "1")  # It hides weights.
        stats = str((scratch / STATS).absolute())
        options.add_session_config_entry("session.collect_node_memory_stats_to_file", stats)
        OrtSession(model, options).run(inputs)

        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.enable_profiling = True
        options.profile_file_prefix = str(scratch / "profile")
        session = OrtSession(model, options)
        for _ in range(1 + runs):  # The reader drops the first, slower run.
            session.run(inputs)
        Path(session.native.end_profiling()).replace(scratch / PROFILE)
