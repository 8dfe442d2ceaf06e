# Cordon as a sidecar of an agent. It needs Kubernetes 1.29 or newer, on nodes with Linux 6.12 or newer.
# A pod cannot create user namespaces, so jobs are confined by the landlock backend.
apiVersion: v1
kind: ConfigMap
metadata:
  name: cordon
data:
  config.yaml: |
    backends: { pin: landlock }
    principals:
      # It shares the daemon's uid, but cannot reach this file or the state, which only the sidecar mounts.
      agent:
        uids: [1000]
        policies: [sealed, read-only, workspace]
        workspaces: [/workspace]
      operator:
        roles: [owner]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent
spec:
  selector:
    matchLabels: { app: agent }
  template:
    metadata:
      labels: { app: agent }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # With restartPolicy it is a sidecar: ready before the agent starts, and stopped after it.
        - name: cordon
          image: registry.example.com/cordon:0.1.0
          restartPolicy: Always
          startupProbe:
            exec: { command: [cordon, health] }
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 60
          readinessProbe:
            exec: { command: [cordon, health] }
            timeoutSeconds: 10
          resources:
            requests: { cpu: 250m, memory: 512Mi }
            # Jobs count towards this limit. The daemon caps their total memory at 75% of it.
            limits: { memory: 6Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: socket, mountPath: /run/cordon }
            - { name: workspace, mountPath: /workspace }
            - { name: state, mountPath: /var/lib/cordon }
            - { name: scratch, mountPath: /tmp }
            - { name: config, mountPath: /etc/cordon, readOnly: true }
      containers:
        - name: agent
          image: registry.example.com/agent:1.0.0
          env:
            - { name: CORDON_SOCKET, value: /run/cordon/daemon/cordon.sock }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            # A read-only mount allows connect(), and prevents the agent from starting its own daemon there.
            - { name: socket, mountPath: /run/cordon, readOnly: true }
            # The same path in both containers, because a request identifies its workspace by path.
            - { name: workspace, mountPath: /workspace }
      volumes:
        - { name: socket, emptyDir: { medium: Memory, sizeLimit: 1Mi } }
        - { name: workspace, emptyDir: {} }
        # Contains the audit log. Use a persistent volume to keep it after the pod is deleted.
        - { name: state, emptyDir: {} }
        - { name: scratch, emptyDir: {} }
        - { name: config, configMap: { name: cordon } }
