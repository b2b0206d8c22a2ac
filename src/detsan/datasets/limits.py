"""How large an input may be. Each limit is well above what real datasets reach."""

MEBIBYTE = 1 << 20

MOST_JSON_BYTES = 16_384 * MEBIBYTE  # COCO 2017 has 450 MB
MOST_TEXT_BYTES = 256 * MEBIBYTE  # a list of two million images has about 100 MB
MOST_XML_BYTES = 32 * MEBIBYTE
MOST_YAML_BYTES = 2 * MEBIBYTE  # 20,000 class names take 0.5 MB

MOST_NESTING = 100  # of folders, and in YAML
MOST_YAML_ALIASES = 100

MOST_PIXELS = 1 << 30  # 32,768 on a side
