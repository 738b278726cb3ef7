"""Random streams: generators, fills and `multinomial`. They are judged by statistics, not by a reference."""
