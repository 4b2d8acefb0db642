"""How a call runs and stops. Only this folder has circles of imports."""
