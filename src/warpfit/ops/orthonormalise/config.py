WIDTH = 256  # the columns that a block holds in registers
# A block gets at least half of WIDTH, so each level then halves the columns or better.
MOST_ROWS = WIDTH // 4
