"""The limits on a chat's images. The router checks them from the header, before any pixel is decoded."""

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # Pillow's names. An animation is read as its first frame.
DEFAULT_CHAT_IMAGES = 64  # The default of --limit-mm-per-prompt.
MAX_CHAT_IMAGES = 1000
MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 50_000_000
MAX_CHAT_PIXELS = 500_000_000  # Of a request's different images together.
MAX_IMAGE_ASPECT_RATIO = 200
MAX_IMAGE_SCANS = 1000  # Each scan of a progressive JPEG is a pass over the whole image. Encoders write about ten.
