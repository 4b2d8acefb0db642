"""How a call runs and stops. Only here do files need each other."""
