"""A second try for tests that meet a rare crash of Open MPI 5.0 under Slurm's PMIx.

A rank crashes in MPI_Init if another rank's message reaches it there. Others have reported the same
crash without runnerd: https://github.com/open-mpi/ompi/issues/12495
"""

import pytest

# Only a failure whose message has the crash's backtrace is tried again.
survives_init_crash = pytest.mark.flaky(reruns=1, only_rerun="mca_pml_ob1_recv_frag_callback_match")
