"""Makes a CA and the certificates that it signs, with the `openssl` command."""

import subprocess
from pathlib import Path

from tensorway.core.system.access import Credentials

_NEW = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"


class Authority:
    def __init__(self, folder, name="ca"):
        self._folder, self._name = Path(folder), name
        self._run(name)

    def sign(self, name, *addresses):
        """Returns a daemon's flags for a new certificate that holds these IP addresses."""
        names = ",".join(f"IP:{address}" for address in addresses)
        signer = ["-CA", f"{self._name}.pem", "-CAkey", f"{self._name}.key"]
        leaf = ["-addext", "basicConstraints=critical,CA:FALSE"]
        self._run(name, *signer, *leaf, "-addext", f"subjectAltName={names}")
        return [f"--{key.replace('_', '-')}={path}" for key, path in self.files(name).items()]

    def files(self, name):
        names = {"tls_cert": f"{name}.pem", "tls_key": f"{name}.key", "tls_ca": f"{self._name}.pem"}
        return {key: self._folder / file for key, file in names.items()}

    def credentials(self, name):
        return Credentials(**{key: path.read_bytes() for key, path in self.files(name).items()})

    def _run(self, name, *options):
        command = [*_NEW.split(), "-subj", f"/CN={name}", "-keyout", f"{name}.key", *options]
        command += ["-out", f"{name}.pem"]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True, timeout=30)
