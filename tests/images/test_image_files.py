"""Photos as phones save them, the limits on them, and where they may be fetched from."""

import io
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import PIL.Image
import PIL.ImageOps
import pytest

from serve_app.errors import RequestError
from serve_app.files.images import read_images
from serve_app.protocols.body import text_bytes
from serve_app.protocols.openai import ChatExchange
from serve_app.protocols.payload import image_at
from serve_app.settings import parse_settings
from tests.support.sight import data_url, picture

ORIENTATION = 0x0112


def read(url, **settings):
    [found] = read_images([image_at(url)], parse_settings({"model": "any", **settings}))
    return found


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
    expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(image_at(url).source)))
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
            redirects = {"/here": "/photo", "/away": f"http://localhost:{port}/elsewhere"}
            self.send_response(302 if self.path in redirects else 200)
            self.send_header("location", redirects.get(self.path, ""))
            self.end_headers()
            self.wfile.write(file.getvalue())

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
