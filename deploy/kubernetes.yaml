# Two proxies on one PostgreSQL ledger, and an agent that can reach only them. docs/deployment.md has the commands
# that create the Secret and the ConfigMaps.
#
# The agent runs in a separate pod, because containers in one pod share a network namespace, and a NetworkPolicy cannot
# distinguish them. The cluster's network plugin enforces NetworkPolicies: a plugin that does not support them accepts
# this file without an error, and leaves the agent's egress unrestricted.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: agent
spec:
  podSelector:
    matchLabels: { app: agent }
  policyTypes: [Ingress, Egress]
  # DNS is blocked too, because a query could exfiltrate a signature. Sentinel resolves host names for the agent.
  egress:
    - to:
        - podSelector:
            matchLabels: { app: sentinel }
      ports:
        - { protocol: TCP, port: 8402 }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sentinel
spec:
  podSelector:
    matchLabels: { app: sentinel }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: agent }
      ports:
        - { protocol: TCP, port: 8402 }
    # Allows Prometheus to scrape the metrics.
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports:
        - { protocol: TCP, port: 4317 }
---
apiVersion: v1
kind: Service
metadata:
  name: sentinel
spec:
  selector: { app: sentinel }
  # Only the proxy that first forwarded an undelivered payment can resend it.
  sessionAffinity: ClientIP
  ports:
    - { name: proxy, port: 8402 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sentinel
spec:
  replicas: 2
  selector:
    matchLabels: { app: sentinel }
  template:
    metadata:
      labels: { app: sentinel }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: sentinel
          image: sentinel:0.2.0 # Replace with your image, built from the Dockerfile.
          env:
            - { name: SENTINEL_POLICY, value: /etc/sentinel/sentinel.toml }
            - { name: SENTINEL_ADMIN, value: "0.0.0.0:4317" }
            - { name: SENTINEL_LOG_JSON, value: "true" }
            - { name: SENTINEL_SET_ADMIN_TOKEN_FILE, value: /secrets/admin.token }
            - { name: SENTINEL__AGENTS__AGENT__TOKEN_FILE, value: /secrets/agent.token }
            - { name: SENTINEL__LEDGER__URL_FILE, value: /secrets/ledger.url }
          ports:
            - { name: proxy, containerPort: 8402 }
            - { name: admin, containerPort: 4317 }
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
          # /readyz is not used: a ledger outage would remove every pod from the Service, and stop free traffic too.
          readinessProbe:
            httpGet: { path: /healthz, port: admin }
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: home, mountPath: /var/lib/sentinel }
            - { name: secrets, mountPath: /var/lib/sentinel/ca.pem, subPath: ca.pem, readOnly: true }
            - { name: secrets, mountPath: /var/lib/sentinel/ca.key, subPath: ca.key, readOnly: true }
            - { name: secrets, mountPath: /secrets, readOnly: true }
            - { name: policy, mountPath: /etc/sentinel, readOnly: true }
      volumes:
        - { name: home, emptyDir: {} }
        - { name: secrets, secret: { secretName: sentinel, defaultMode: 288 } } # 0440
        - { name: policy, configMap: { name: sentinel-policy } }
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
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: agent
          image: my-agent:1 # Replace with your agent's image.
          envFrom:
            - configMapRef: { name: sentinel-agent-env }
          env:
            - { name: AGENT_TOKEN, valueFrom: { secretKeyRef: { name: sentinel, key: agent.token } } }
            # The kubelet sets SENTINEL_SERVICE_HOST to the address of the Service above.
            - { name: HTTPS_PROXY, value: "http://agent:$(AGENT_TOKEN)@$(SENTINEL_SERVICE_HOST):8402" }
            - { name: HTTP_PROXY, value: $(HTTPS_PROXY) }
            - { name: https_proxy, value: $(HTTPS_PROXY) }
            - { name: http_proxy, value: $(HTTPS_PROXY) }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: public, mountPath: /sentinel, readOnly: true }
      volumes:
        - name: public
          configMap:
            name: sentinel-public
            items:
              - { key: ca-bundle.pem, path: ca-bundle.pem }
              - { key: proxy.cjs, path: node/proxy.cjs }
              - { key: sitecustomize.py, path: python/sitecustomize.py }
