"""The decode worker: judges the KV that arrives, and does all sampling."""
