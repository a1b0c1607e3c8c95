"""A PostgreSQL standby that holds what its primary held when it was made, and gets no more."""

from tests.servers import Postgres, program, server_folder


class Standby(Postgres):
    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def __enter__(self):
        self.folder = server_folder()
        copy = ["-d", self._primary.url, "-D", "data", "--checkpoint=fast", "--no-sync"]
        self._run(program("pg_basebackup"), *copy)
        self._run("touch", "data/standby.signal")
        self.start()
        return self

    def promote(self):
        self._run(self._pg_ctl, "promote", "-D", "data")
