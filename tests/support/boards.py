"""QEMU in the place of a real board: a GDB server or a serial port, on the loopback address."""

import contextlib
import shutil
import socket
import subprocess
import threading

import pytest

MACHINES = {"stm32f405": "netduinoplus2", "nrf51822": "microbit"}


def needs_gdb():
    found = shutil.which("arm-none-eabi-gdb") or shutil.which("gdb-multiarch")
    return found or pytest.skip("gdb-multiarch is not installed")


@contextlib.contextmanager
def emulated_board(chip, firmware=None):
    """Gives the `board` simulator's options: for the firmware's serial port, or else for GDB."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, descriptor = f"127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = ["qemu-system-arm", "-M", MACHINES[chip], "-display", "none", "-monitor", "none"]
        command += ["-chardev", f"socket,id=link,fd={descriptor},server=on,wait=off,nodelay=on"]
        command += [
            "-icount",
            "shift=4",
        ]  # Its timers then count instructions, not the host's time.
        if firmware:
            command += ["-serial", "chardev:link", "-kernel", str(firmware)]
        else:
            command += ["-serial", "none", "-S", "-gdb", "chardev:link"]
        with subprocess.Popen(command, pass_fds=[descriptor], stderr=subprocess.DEVNULL) as qemu:
            try:
                yield {"serial": f"socket://{address}"} if firmware else {"gdb": address}
            finally:
                qemu.kill()


@contextlib.contextmanager
def faulty_wire(options, change):
    """Passes bytes between the computer and a board. `change(position, data)` alters the board's.

    It returns None to cut the wire.
    """
    ((key, address),) = options.items()
    board = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
    listener = socket.create_server(("127.0.0.1", 0))

    def copy(source, destination, change):
        position = 0
        with contextlib.suppress(OSError):
            while (data := source.recv(4096)) and (changed := change(position, data)) is not None:
                destination.sendall(changed)
                position += len(data)
        with contextlib.suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)

    def serve():
        with listener.accept()[0] as computer:
            unchanged = (computer, board, lambda position, data: data)
            threading.Thread(target=copy, args=unchanged, daemon=True).start()
            copy(board, computer, change)

    threading.Thread(target=serve, daemon=True).start()
    with board, listener:
        yield {key: f"{address.rpartition(':')[0]}:{listener.getsockname()[1]}"}
