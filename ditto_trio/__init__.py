"""An agent runtime on structured concurrency, for trio and asyncio."""
