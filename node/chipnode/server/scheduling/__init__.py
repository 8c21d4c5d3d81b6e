"""The request queue, the cost model, batch scheduling and admission control."""
