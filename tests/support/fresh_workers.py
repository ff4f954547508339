"""Replaces each worker of pytest-xdist that has grown large. XLA never frees a compiled program."""

from xdist.scheduler import LoadScopeScheduling

from tests.support import processes

MOST_BYTES = 2_300_000_000
"""A worker that is larger gets no further test. It starts with about 1 GB."""


class FreshWorkerScheduling(LoadScopeScheduling):
    """Hands out tests one by one. A worker stays with a file, whose tests share their programs."""

    def __init__(self, config, log):
        super().__init__(config, log)
        self._files, self._retired = {}, set()

    def _split_scope(self, nodeid):
        return nodeid

    def _assign_work_unit(self, node):
        own = self._files.pop(node, None)
        taken = set(self._files.values())
        test = min(self.workqueue, key=lambda x: (_file_of(x) != own, _file_of(x) in taken))
        self._files[node] = _file_of(test)
        self.workqueue.move_to_end(test, last=False)
        super()._assign_work_unit(node)

    def _reschedule(self, node):
        is_working = self.assigned_work[node] and not node.shutting_down
        if is_working and self.workqueue and _resident_bytes(node) > MOST_BYTES:
            self._retired.add(node)
            node.shutdown()  # It first runs the tests that it has been given.
        super()._reschedule(node)

    def remove_node(self, node):
        self._files.pop(node, None)
        crashed_test = super().remove_node(node)
        if node in self._retired and not crashed_test:
            node.ensure_teardown()
            if self.workqueue:
                self.config.pluginmanager.getplugin("dsession")._clone_node(node)
        return crashed_test


def _file_of(test):
    return test.split("::")[0]


def _resident_bytes(node):
    return processes.resident_bytes(node.gateway._rinfo().pid)
