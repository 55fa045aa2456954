"""A link through a serial port."""

import serial

from mcu_core.base.errors import SimulationError
from mcu_simulators.firmware.link import Link, Stopped

# Reads wait in short turns, since changing a port's timeout sets the whole port up again.
_TURN_SECONDS = 0.05
_WRITE_SECONDS = 10


class SerialLink(Link):
    """`port` is a device, or any URL that pyserial knows, such as socket://127.0.0.1:4000."""

    def __init__(self, port: str, baud: int) -> None:
        try:
            self._port = serial.serial_for_url(
                port, baud, timeout=_TURN_SECONDS, write_timeout=_WRITE_SECONDS, exclusive=True
            )
        except (OSError, ValueError) as error:
            raise SimulationError(
                f"Cannot open the serial port {port} ({error}). Check its name, and close any "
                "terminal that has it open."
            ) from None

    def close(self) -> None:
        self._port.close()

    def send(self, data: bytes) -> None:
        try:
            self._port.write(data)
        except OSError as error:
            raise Stopped(f"lost its link ({error})") from None

    def receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not self.seconds_left():
                raise self.silence()
            try:
                data += self._port.read(size - len(data))
            except OSError as error:
                raise Stopped(f"lost its link ({error})") from None
        return data
