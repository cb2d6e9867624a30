"""The shared secret of daemons that a job starts for itself."""

import secrets


def new_token() -> str:
    return secrets.token_hex(16)


def token_environment(token: str | None) -> dict[str, str]:
    """For a daemon. Any user can read a command line, but only the owner an environment."""
    return {"TENSORWAY_TOKEN": token or "", "TENSORWAY_TOKEN_FILE": ""}
