"""A node other than node 0: it reports each attempt, and does as the leader decides."""

import logging
import time

from launcher.errors import EXIT_STOPPED
from launcher.supervisor.addresses import NoLeader
from launcher.supervisor.coordinator import Follower, NodeReport, Verdict
from launcher.supervisor.node import Node
from launcher.supervisor.restart import decide

logger = logging.getLogger(__name__)


class FollowingNode(Node):
    def run(self) -> int:
        topology, first_plan = self.plan.topology, self.plan
        is_replaceable = self.plan.capabilities.restarts_nodes
        expects_leader = self.context.scripted or is_replaceable
        follower = Follower(self.paths, topology.nnodes, self.listing, expects_leader, self.roll)
        report = self._report_of_predecessor(follower) if is_replaceable else None
        self.roll.sign(topology.node_rank)
        while True:
            report = report or self.attempt(
                follower.abort_reason, lambda: self.roll.sign(topology.node_rank, follower.join())
            )
            verdict = self._await_verdict(follower, report)
            if verdict is None and is_replaceable and not (report.clean or self.stop.poll(now=True)):
                raise NoLeader("Node 0 is gone, and none has taken its place.", "This pod starts again.")
            if verdict is None:
                return self._end_alone(report)
            if verdict.status is not None:
                return verdict.status
            if is_replaceable and self.stop.poll():
                return EXIT_STOPPED  # That request was for the leader before. This node's next pod will not have it.
            self.plan, report = first_plan.meeting_at(port=verdict.port), None
            follower.open()

    def _report_of_predecessor(self, follower: Follower) -> NodeReport | None:
        """If this node replaces one whose attempt still goes on. The others might otherwise wait for it for long."""
        node = self.plan.topology.node_rank
        earlier = self.roll.presence(node)
        if not (earlier and follower.is_under_way(earlier.attempt)):
            return None
        return NodeReport(node=node, failures=[self.roll.diagnose(node, self._scheduler_name(node))])

    def _await_verdict(self, follower: Follower, report: NodeReport) -> Verdict | None:
        recovery = self.plan.recovery
        if not self.plan.capabilities.restarts_nodes:
            return follower.await_verdict(report, recovery.save_timeout)
        deadline = time.monotonic() + recovery.start_timeout
        return follower.await_verdict(
            report, recovery.save_timeout, lambda: time.monotonic() < deadline and not self.stop.poll()
        )

    def _end_alone(self, own: NodeReport) -> int:
        """With no leader to ask, this node answers only for itself."""
        others = [NodeReport(node=node, clean=True) for node in range(self.plan.topology.nnodes) if node != own.node]
        decision = decide(self.policy, [own, *others], self.stop.poll(now=True), restarts_used=0)
        if decision.diagnosis:
            logger.info(decision.diagnosis.describe())
        return decision.exit_status
