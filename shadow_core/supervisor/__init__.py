"""The process that the user started. It keeps a gateway, GMS and two engines running."""
