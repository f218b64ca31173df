"""How rows travel from the ingress to a replica, and their events back."""
