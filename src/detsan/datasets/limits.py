"""Size limits for inputs. Each is far above the size of real datasets."""

MEBIBYTE = 1 << 20

MAX_JSON_BYTES = 16_384 * MEBIBYTE  # COCO 2017 has 450 MB
MAX_TEXT_BYTES = 256 * MEBIBYTE  # a list of two million images has about 100 MB
MAX_XML_BYTES = 32 * MEBIBYTE
MAX_YAML_BYTES = 2 * MEBIBYTE  # 20,000 class names take 0.5 MB

MAX_NESTING = 100  # for folders and for YAML
MAX_YAML_ALIASES = 100

MAX_PIXELS = 1 << 30  # 32,768 x 32,768

# A few bytes can describe a huge mask. These keep the work for one object below a second or two.
MAX_MASK_SIDE = 1 << 16  # of an image with painted masks
MAX_MASK_RUNS = 1 << 22
MAX_EMBEDDED_PIXELS = 1 << 26  # of a PNG inside an annotation
MAX_OUTLINE_PIXELS = 1 << 22  # the length of an object's polygons
