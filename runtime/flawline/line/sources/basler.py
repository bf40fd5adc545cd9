"""A Basler camera, through pypylon."""

import time
from typing import Any, Literal

from pydantic import Field, field_validator

from flawline.errors import ConfigError, require_extra
from flawline.imaging.pixel_formats import PIXEL_FORMATS, RawFrame
from flawline.line.core.id_sequence import MAX_ID_GAP, IdSequence
from flawline.line.core.part import Cause, Part
from flawline.line.settings import NonEmptyString, StationSettings
from flawline.line.sources.base import POLL_TIMEOUT_SECONDS, CameraSettings, FrameSource, SourceLostError
from flawline.line.station import Station

FRAME_TIMEOUT_SECONDS = 5.0  # if an expected frame takes longer, the camera is reopened

_DEVICE_CLASSES = {"gige": "BaslerGigE", "usb": "BaslerUsb", "emulator": "BaslerCamEmu"}
_LEGACY_FORMAT_NAMES = {"RGB8Packed": "RGB8", "BGR8Packed": "BGR8", "BGRA8Packed": "BGRa8", "RGBA8Packed": "RGBa8"}
_INVALID_BLOCK_ID = 2**64 - 1
_UNREQUESTED_FRAME_MESSAGE = "the camera sent a frame without a trigger"


class BaslerSettings(CameraSettings):
    transport: Literal["gige", "usb", "emulator"]
    serial: NonEmptyString | None = Field(None, coerce_numbers_to_str=True)
    trigger: NonEmptyString | None = None
    features: dict[str, bool | int | float | str] = Field(default_factory=dict)

    @field_validator("trigger")
    @classmethod
    def _check_trigger_input(cls, trigger: str | None) -> str | None:
        if trigger == "Software":
            raise ValueError("specify an input line such as Line1; for software triggers, add [modbus]")
        return trigger

    def create_source(self, station: Station, is_triggered: bool) -> FrameSource:
        return BaslerSource(station, self, is_triggered)

    def check_plc_compatibility(self, station_settings: StationSettings) -> None:
        if self.trigger:
            raise ValueError("basler.trigger: with [modbus], the PLC triggers the camera; remove one of them")


SETTINGS_CLASS = BaslerSettings


class BaslerSource(FrameSource):
    """With a PLC, the camera uses software triggers. Otherwise it is triggered by an input line, or is free-running."""

    def __init__(self, station: Station, settings: BaslerSettings, is_triggered: bool) -> None:
        super().__init__(station, is_triggered)
        with require_extra("line"):  # imported lazily, because configs are also read on machines without a camera
            from pypylon import genicam, pylon
        self._pylon, self._genicam = pylon, genicam
        self.camera: Any = pylon.InstantCamera()
        self._settings = settings
        self._trigger_source = "Software" if is_triggered else settings.trigger
        # Only this transport is enumerated, because GigE discovery broadcasts on every network.
        self._transport = pylon.TlFactory.GetInstance().CreateTl(_DEVICE_CLASSES[settings.transport])
        self._block_ids = IdSequence(1, None)  # GigE cameras wrap from 65535 to 1
        self._pixel_format = ""
        self._queue_empty_time = self._last_frame_time = 0.0

    def open_input(self) -> None:
        self.camera.Attach(self._transport.CreateDevice(self._find_device()))
        self.camera.Open()
        trigger_features = {"TriggerSelector": "FrameStart", "TriggerMode": "On", "TriggerSource": self._trigger_source}
        for name, value in [
            *self._settings.features.items(),
            *(trigger_features.items() if self._trigger_source else ()),
        ]:
            self._set_feature(name, value)
        format_name = self.camera.PixelFormat.Value
        self._pixel_format = _LEGACY_FORMAT_NAMES.get(format_name, format_name)
        if self._pixel_format not in PIXEL_FORMATS:
            raise ConfigError(
                f"the camera's pixel format {format_name} is unsupported",
                hint=f"set basler.features.PixelFormat to {', '.join(PIXEL_FORMATS)}",
            )
        self._block_ids.reset_position()
        self._queue_empty_time = self._last_frame_time = time.monotonic()
        self.camera.StartGrabbing(self._pylon.GrabStrategy_OneByOne)

    def close_input(self) -> None:
        self.camera.DestroyDevice()

    def poll_frames(self) -> None:
        if self.camera.IsCameraDeviceRemoved() or not self.camera.IsGrabbing():
            raise SourceLostError("the camera was disconnected")
        if not self.is_triggered:
            if (
                not self._retrieve_frame(POLL_TIMEOUT_SECONDS, None)
                and not self._trigger_source
                and time.monotonic() - self._last_frame_time > FRAME_TIMEOUT_SECONDS
            ):
                raise SourceLostError(f"the camera has sent no frame for {FRAME_TIMEOUT_SECONDS:g} s")
        elif self._wait_for_trigger_ready() and (part := self.pop_latest_request(POLL_TIMEOUT_SECONDS)):
            if self.camera.NumReadyBuffers.Value:  # every later part would get the previous part's frame
                self.station.fault(f"no frame: {_UNREQUESTED_FRAME_MESSAGE}", part)
                raise SourceLostError(_UNREQUESTED_FRAME_MESSAGE)
            if self.fault_if_out_of_view(part, self._settings):
                return
            self.camera.ExecuteSoftwareTrigger()
            if not self._retrieve_frame(FRAME_TIMEOUT_SECONDS, part):
                # Reconnecting ensures that the frame can't arrive later and be assigned to the next part.
                raise SourceLostError(f"the camera did not respond to a trigger in {FRAME_TIMEOUT_SECONDS:g} s")

    def _wait_for_trigger_ready(self) -> bool:
        if not self.camera.CanWaitForFrameTriggerReady():
            return True
        return self.camera.WaitForFrameTriggerReady(
            round(FRAME_TIMEOUT_SECONDS * 1000), self._pylon.TimeoutHandling_ThrowException
        )

    def _find_device(self) -> Any:
        serial = self._settings.serial
        devices = {device.GetSerialNumber(): device for device in self._transport.EnumerateDevices()}
        available_serials = ", ".join(devices) or "none"
        if serial is None and len(devices) > 1:
            raise ConfigError(
                f"found {len(devices)} {self._settings.transport} cameras",
                hint=f"set basler.serial to one of {available_serials}",
            )
        if serial is None and devices:
            # Pin the serial number: after a lost connection, another camera might be enumerated first.
            serial = next(iter(devices))
            self._settings = self._settings.model_copy(update={"serial": serial})
        if serial not in devices:
            raise SourceLostError(
                f"the {self._settings.transport} camera was not found; available serial numbers: {available_serials}"
            )
        return devices[serial]

    def _set_feature(self, name: str, value: object) -> None:
        value_text = str(int(value) if isinstance(value, bool) else value)
        try:
            self.camera.GetNodeMap().GetNode(name).FromString(value_text)
        except self._genicam.GenericException as error:
            raise ConfigError(
                f"cannot set camera feature {name} = {value_text}: {str(error).partition(' : ')[0]}",
                hint="check the [basler] table",
            ) from error

    def _retrieve_frame(self, timeout: float, part: Part | None) -> bool:
        grab_result = self.camera.RetrieveResult(round(timeout * 1000), self._pylon.TimeoutHandling_Return)
        now = time.monotonic()
        # A frame that waited in the driver's queue may have arrived at any time since the queue was last empty.
        arrival_time = min(now, self._queue_empty_time + POLL_TIMEOUT_SECONDS)
        if not self.camera.NumReadyBuffers.Value:
            self._queue_empty_time = now
        if not grab_result.IsValid():
            return False
        self._last_frame_time = now
        try:
            if not part:
                self._fault_lost_frames(grab_result.BlockID)
            if grab_result.GrabSucceeded():
                # GetImageBuffer copies, so the buffer can be released to the driver.
                width, padding = grab_result.Width, grab_result.PaddingX
                pitch = PIXEL_FORMATS[self._pixel_format].compute_row_bytes(width) + padding if padding else None
                frame = RawFrame(grab_result.GetImageBuffer(), width, grab_result.Height, self._pixel_format, pitch)
                self.station.push(frame, part, trigger_time=arrival_time, copy=False)
            else:
                self.station.fault(
                    f"the frame is torn: {grab_result.GetErrorDescription()}", part, cause=Cause.BAD_FRAME
                )
        finally:
            grab_result.Release()
        return True

    def _fault_lost_frames(self, block_id: int) -> None:
        """Fault one part per skipped block id, to keep the part ids aligned with the camera's frame counter."""
        if block_id == _INVALID_BLOCK_ID:
            block_id = self._block_ids.get_next_id() if self._block_ids.latest_id else 0
        if block_id == 0:  # a USB camera's first frame, or a camera without a frame counter
            self._block_ids.reset_position(65535)
            return
        skipped_ids = self._block_ids.advance_to_id(block_id)
        if skipped_ids is None:
            reason = f"the camera's frame counter jumped backward, or forward by more than {MAX_ID_GAP}"
            self.station.fault(f"dropped: {reason}", cause=Cause.DROPPED)  # the part in this frame
            raise SourceLostError(reason)
        for _ in skipped_ids:
            self.station.fault("dropped: the frame was lost in transfer from the camera", cause=Cause.DROPPED)
