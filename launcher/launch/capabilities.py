"""What the rest of fmlaunch needs to know about a scheduler. Nothing asks for one by its name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capabilities:
    settings: frozenset[str] = frozenset()
    """The keys of SchedulerSettings that it acts on. Any other that the user sets gets a warning."""
    starts_nodes: bool = True
    """Whether the nodes are other machines. If not, this machine is one of them."""
    queues: bool = True
    """Whether it is asked for resources, and answers with a job's id. If not, fmlaunch itself holds the run."""
    shares_files: bool = True
    """Whether the nodes have this machine's files and its fmlaunch, so that they can be checked here."""
    restarts_nodes: bool = False
    """Whether it starts a node again that exits with anything but 0. If not, our job script sees to lost nodes."""
    ends_survivors: bool = True
    """Whether the loss of one node makes it end the others. If not, node 0 has to notice the loss."""
    masks_gpus: bool = True
    """Whether a job sees only the GPUs that it was granted."""
    keeps_ended_jobs: bool = False
    """Whether a job stays until it is cancelled, even after its end."""
    forgets_ended_jobs: bool = False
    """Whether it says nothing of a job that has ended, so that only what the job's script left tells of a deletion."""
    gives_notice: bool = False
    """Whether it sends USR2 before it kills a job, and USR1 before it suspends one."""
    node0_address_variable: str = ""
    """A variable that has node 0's address on each node, for where that node's name does not resolve."""

    @property
    def takes_hosts(self) -> bool:
        """Whether the user names the machines."""
        return "hosts" in self.settings
