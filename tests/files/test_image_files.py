"""Photos as phones save them, the limits on them, and where they may be fetched from."""

import asyncio
import io
import struct
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import numpy
import PIL.Image
import PIL.ImageOps
import pytest

from serve_app.errors import RequestError
from serve_app.files import image_urls
from serve_app.files.images import open_images
from serve_app.protocols.body import text_bytes
from serve_app.protocols.chats import ImagePart
from serve_app.protocols.openai import ChatExchange
from serve_app.settings import parse_settings
from tests.support.ray_server import wait_for
from tests.support.sight import data_url, picture

ORIENTATION = 0x0112


def read(url, detail=None, **settings):
    part = ImagePart(type="image_url", image_url={"url": url, "detail": detail}).plain()
    [found] = open_images([part["image"]], parse_settings({"model": "any", **settings}))
    return found.decode()


def parse(urls, **limits):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    settings = parse_settings({"model": "any", "limits": limits})
    return ChatExchange({"messages": [{"role": "user", "content": parts}]}, settings)


def test_a_photo_is_turned_upright():
    photo = PIL.Image.new("RGB", (40, 20), "blue")
    photo.paste("red", (0, 0, 20, 20))
    exif = PIL.Image.Exif()
    exif[ORIENTATION] = 6
    found = read(data_url(photo, "JPEG", exif=exif))
    assert found.size == (20, 40)
    assert found.getpixel((10, 5)) == pytest.approx((255, 0, 0), abs=8)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_pillows(orientation):
    exif = PIL.Image.Exif()
    exif[ORIENTATION] = orientation
    url = data_url(picture(1, (6, 4)), "PNG", exif=exif)
    expected = PIL.ImageOps.exif_transpose(PIL.Image.open(urlopen(url)))
    assert read(url).tobytes() == expected.tobytes()


def test_odd_metadata_does_not_spoil_a_photo():
    photo = PIL.Image.new("RGB", (40, 20))
    turned = struct.pack("<HHII", ORIENTATION, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    assert read(data_url(photo, "JPEG", exif=exif)).size == (20, 40)
    assert read(data_url(photo, "PNG", exif=b"Exif\0\0unreadable")).size == (40, 20)


@pytest.mark.parametrize(
    ("mode", "color", "kind", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 255), "PNG", (0, 0, 0)),
        ("L", 100, "JPEG", (100, 100, 100)),
        ("I;16", 100 * 257, "PNG", (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGB", (10, 200, 30), "WEBP", (10, 200, 30)),
        ("RGB", (10, 200, 30), "GIF", (10, 200, 30)),
    ],
)
def test_modes_and_formats(mode, color, kind, expected):
    found = read(data_url(PIL.Image.new(mode, (8, 8), color), kind))
    assert found.getpixel((4, 4)) == pytest.approx(expected, abs=4)


@pytest.mark.parametrize(
    ("urls", "limits", "message"),
    [
        ([data_url(picture(0))] * 3, {"max_images": 2}, "may have 2"),
        ([data_url(picture(0))], {"max_image_bytes": 100}, "over 100 bytes"),
        ([data_url(picture(0))[:150]], {"max_image_pixels": 100}, "over 100 pixels"),
        (["data:image/png;base64,aGVsbG8="], {}, "is none of JPEG"),
        (["data:image/png;base64,ü"], {}, "in base64"),
        ([data_url(picture(0))] * 2, {"max_prompt_pixels": 2000}, "pixels together"),
        (["http://xn--a..invalid/a.png"], {}, "is not valid"),
        (["file:///photo.png"], {}, "should begin with data:"),
        (["https://cdn.example/photo.png"], {}, "`media_hosts`"),
    ],
)
def test_what_is_refused_before_it_is_decoded(urls, limits, message):
    with pytest.raises(RequestError, match=message):
        parse(urls, **limits)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("float32", [0, 0.2, 1]),
        ("float32", [-1, -0.6, 1]),
        ("float32", [0, 51, 255]),
        ("int32", [0, 51 * 257, 65535]),
        ("int32", [0, 200_000, 1_000_000]),
        ("uint16", [0, 819, 4095]),
    ],
)
def test_a_deep_tiff_keeps_its_shades(dtype, values):
    found = read(data_url(PIL.Image.fromarray(numpy.array([values], dtype)), "TIFF"))
    assert numpy.asarray(found)[0, :, 0].tolist() == [0, 51, 255]


def test_low_detail_shrinks_an_image():
    url = data_url(PIL.Image.new("RGB", (2048, 1024)))
    assert read(url, "low").size == (512, 256)
    assert read(url, "high").size == (2048, 1024)


def test_a_file_that_is_cut_short():
    with pytest.raises(RequestError, match="cut short"):
        read(data_url(picture(0))[:500])


def test_images_do_not_count_as_text():
    assert text_bytes(b'{"url": "data:image/png;base64,%s", "text": "hi"}' % (b"A" * 999)) < 20


@pytest.fixture
def host():
    file = io.BytesIO()
    picture(0).save(file, "PNG")
    asked = []

    class Photos(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path == "/drips":
                self.drip()
                return
            redirects = {"/here": "/photo", "/away": f"http://localhost:{port}/elsewhere"}
            self.send_response(302 if self.path in redirects else 200)
            self.send_header("location", redirects.get(self.path, ""))
            self.end_headers()
            self.wfile.write(file.getvalue())

        def drip(self):
            """Headers without end, until the client leaves."""
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\n")
                for _ in range(1000):
                    self.wfile.write(b"x: y\r\n")
                    time.sleep(0.05)
            asked.append("ended")

    with ThreadingHTTPServer(("127.0.0.1", 0), Photos) as server:
        port = server.server_port
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{port}", asked
        server.shutdown()


def test_only_the_named_hosts_are_asked(host):
    place, asked = host
    assert read(f"http://{place}/here", media_hosts=place).tobytes() == picture(0).tobytes()
    with pytest.raises(RequestError, match="'localhost:"):
        read(f"http://{place}/away", media_hosts=place)
    with pytest.raises(RequestError, match="media_hosts"):
        read(f"http://{place}/other-port", media_hosts="127.0.0.1")
    with pytest.raises(RequestError, match="over 100 bytes"):
        read(f"http://{place}/photo", media_hosts=place, limits={"max_image_bytes": 100})
    assert asked == ["/here", "/photo", "/away", "/photo"]


def test_the_time_limit_covers_a_host_that_drips_its_headers(host, monkeypatch):
    monkeypatch.setattr(image_urls, "FETCH_S", 0.5)
    with pytest.raises(RequestError, match="took over 0.5 s"):
        read(f"http://{host[0]}/drips", media_hosts=host[0])


def test_a_slow_host_holds_up_nobody_else_and_is_left_with_its_client(host):
    place, asked = host
    settings = parse_settings({"model": "any", "media_hosts": place})

    def fetching(path):
        part = {"type": "image_url", "image_url": f"http://{place}{path}"}
        chat = {"messages": [{"role": "user", "content": [part]}], "n": 2}
        return image_urls.with_images_fetched(ChatExchange(chat, settings).requests, settings)

    async def run():
        slow = [asyncio.create_task(fetching("/drips")) for _ in range(6)]
        await asyncio.to_thread(wait_for, lambda: asked.count("/drips") == 6, "the slow fetches")
        rows = await fetching("/photo")
        assert not any(task.done() for task in slow)
        for task in slow:
            task.cancel()
        await asyncio.wait(slow)
        return rows

    first, second = asyncio.run(run())
    assert first.prompt is second.prompt
    assert first.prompt.messages[0]["content"][0]["image"].source.startswith(b"\x89PNG")
    assert asked.count("/photo") == 1
    wait_for(lambda: asked.count("ended") == 6, "the slow connections to close", 30)
