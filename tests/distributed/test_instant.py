from unittest.mock import Mock

import torch

from ddp_lab.distributed import instant


def test_an_instant_is_recorded_on_the_stream_that_is_current(monkeypatch):
    """Emulated, with streams that differ only in their id or their device."""
    streams = [torch.Stream(stream_id=n, device_index=gpu, device_type=1) for n, gpu in ((0, 0), (3, 0), (0, 1))]
    current = Mock()
    monkeypatch.setattr(instant, "_streams", {})
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: current.event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _index: current.stream)
    monkeypatch.setattr(torch.cuda, "current_stream", looked_up := Mock(side_effect=lambda _device: current.stream))
    for current.stream in streams * 2:
        assert instant.Instant(torch.device("cuda", current.stream.device_index)).stream is current.stream
        current.event.record.assert_called_with(current.stream)
    assert looked_up.call_count == len(streams)
