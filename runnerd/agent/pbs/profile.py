"""PBS's profile: the variables through which PBS describes an allocation.

It has no variable for the node's name or for the number of nodes, which are in PBS_NODEFILE. Nor
has it one for GPUs, though a site's cgroups hook sets CUDA_VISIBLE_DEVICES.
"""

from ..messages import SchedulerProfile

PROFILE = SchedulerProfile(
    name="PBS",
    job_variable="PBS_JOBID",
    container_variables=r"PBS_(JOBID|JOBNAME|QUEUE)|NCPUS|OMP_NUM_THREADS",
    gpu_request_fix="check that pbs.queue has GPUs, and remove pbs.whole_nodes if the site grants "
    "only the GPUs that are asked for",
    extension="pbs",
    only_counts_gpus=True,
)
