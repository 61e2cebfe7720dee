"""What an earlier run may have left in a worker's folder."""

import shutil

from shadow_core.base.errors import ShadowError
from shadow_core.base.folder import Folder, is_locked, is_occupied, remove_home


def take(folder: Folder) -> None:
    """Become the folder's supervisor, unless some part of a worker runs there."""
    folder.claim("supervisor")
    folder.claim("gateway")
    gms_runs = any(map(is_locked, folder.path.glob("gms-*.lock")))
    if gms_runs or any(map(is_occupied, folder.engines.iterdir())):
        raise ShadowError(f"{folder.path} is in use by a GMS or engine; add --shadow-join")
    clear(folder)


def clear_engines(folder: Folder) -> None:
    for home in folder.engines.glob("*engine-*"):
        remove_home(home)


def clear(folder: Folder) -> None:
    """Remove nothing that we did not make."""
    folder.remove_responses()
    shutil.rmtree(folder.crashes, ignore_errors=True)
    clear_engines(folder)
    ours = ["gms-*.held", "gms-*.sock", "gateway.sock", "supervisor.sock", "*.unshared"]
    ours += ["relay.sock", "relay-*.count"]
    ours += [path.name for path in (folder.history, folder.gateway_record, folder.failed_start)]
    for pattern in ours:
        for path in folder.path.glob(pattern):
            path.unlink(missing_ok=True)
