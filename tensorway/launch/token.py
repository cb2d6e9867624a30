"""Makes the token for daemons that a job starts for itself, and passes it to them."""

import secrets


def new_token() -> str:
    return secrets.token_hex(16)


def token_environment(token: str | None) -> dict[str, str]:
    """Returns the environment variables that give a daemon this token.

    A flag would not do: any user can read a command line, but only its owner can read a process's
    environment.
    """
    return {"TENSORWAY_TOKEN": token or "", "TENSORWAY_TOKEN_FILE": ""}
