"""The QRM front end: host memory for KubeWharf's kubelet and Katalyst's out-of-band manager."""
