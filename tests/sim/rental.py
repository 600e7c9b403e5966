"""A rented container: a modelled host with an id, a label, an address that may change, and a folder of outputs."""

import math

from tests.sim.kernel import HOME, Process
from tests.sim.programs import Card, Host

OUT = f"{HOME}/out"
_COLLEAGUE_MIB = 4000


class Rental(Host):
    def __init__(self, world, number, label, address, gives_id):
        cards = [Card(f"GPU-{number}", "RTX 4090", 24000, 0)]
        super().__init__(f"{label}-{number}", world.loop, world.timing, world.observer, cards, hides_pids=True)
        self.id, self.label, self.address, self.gives_id = number, label, address, gives_id
        self.state, self.calm = "running", True
        self.ended_at, self.halted_at = math.inf, 0
        self.written_at = {}
        """By output: the moment of its last write."""
        self.folders[OUT] = self.folders[HOME]["out"] = {}
        self.start()

    def start(self):
        """Its first process has the id, if the image leaves that there, and tells one start from the next."""
        first = Process(self, "init")
        del self.processes[first.pid]
        first.pid = first.session = 1
        first.env = {"CONTAINER_ID": str(self.id)} if self.gives_id else {}
        self.processes[1], self.up = first, True

    def halt(self):
        self.halted_at = self.observer.moment()
        super().halt()

    def used_mib(self, index):
        return super().used_mib(index) + _COLLEAGUE_MIB * len(self.living("colleague"))

    def write_output(self, name):
        """A file that is there already keeps its inode and its size."""
        path, data = f"{OUT}/{name}", self.chance.randbytes(8)
        if path not in self.files:
            self.create(path)
        self.files[path].overwrite(data)
        self.written_at[name] = self.observer.moment()
        self.observer.world.note(f"{name} is written on {self.name}")

    def outputs(self):
        return {name: inode.data for name, inode in self.folders[OUT].items()}

    def row(self):
        """As Vast lists it."""
        intended = "running" if self.state == "running" else "stopped"
        status = {"actual_status": "running" if self.up else "exited", "intended_status": intended}
        return {
            "id": self.id,
            "label": self.label,
            "ssh_host": self.address,
            "ssh_port": 22,
            "dph_total": 0.4,
            **status,
        }
