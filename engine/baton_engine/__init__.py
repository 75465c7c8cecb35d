"""The engine that both workers run: scheduler, block pool, models, rope and sampling."""
