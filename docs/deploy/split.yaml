# A router in front of prefill and decode workers. docs/deploy.md explains it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: baton
data:
  MODEL: ibm-granite/granite-3.1-1b-a400m-instruct
  QUANTIZATION: w8a8
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {app: baton, role: router}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-router
spec:
  replicas: 1
  selector:
    matchLabels: {app: baton, role: router}
  template:
    metadata:
      labels: {app: baton, role: router}
    spec:
      terminationGracePeriodSeconds: 135
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: router
          image: baton
          args:
            - router
            - --prefiller-service=baton-prefill:8000
            - --decoder-service=baton-decode:8000
            - --model-label=$(MODEL)
            - --worker-wait=60
            - --host=0.0.0.0
            - --port=8000
            - --drain-timeout=120
            - --log-format=json
          envFrom:
            - configMapRef: {name: baton}
            - secretRef: {name: baton}
          ports:
            - {name: http, containerPort: 8000}
          lifecycle:
            preStop:  # New requests keep coming until every node has heard that the pod is ending.
              exec:
                command: [sleep, "5"]
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-prefill
spec:
  clusterIP: None  # Headless: the name has the address of every pod that is ready.
  selector: {app: baton, role: prefill}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-prefill
spec:
  replicas: 1
  selector:
    matchLabels: {app: baton, role: prefill}
  template:
    metadata:
      labels: {app: baton, role: prefill}
    spec:
      terminationGracePeriodSeconds: 130
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: prefill
          image: baton
          args:
            - serve
            - $(MODEL)
            - --quantization=$(QUANTIZATION)
            - --kv-transfer-config.kv_role=kv_producer
            - --kv-transfer-config.kv_port=8100
            - --host=0.0.0.0
            - --port=8000
            - --drain-timeout=120
            - --log-format=json
          envFrom:
            - configMapRef: {name: baton}
            - secretRef: {name: baton}
          ports:
            - {name: http, containerPort: 8000}
            - {name: kv, containerPort: 8100}
          startupProbe:  # A worker answers nothing until it has loaded. This allows 30 minutes.
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {cpu: "2", memory: 8Gi}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-decode
spec:
  clusterIP: None  # Headless: the name has the address of every pod that is ready.
  selector: {app: baton, role: decode}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-decode
spec:
  replicas: 2
  selector:
    matchLabels: {app: baton, role: decode}
  template:
    metadata:
      labels: {app: baton, role: decode}
    spec:
      terminationGracePeriodSeconds: 130
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: decode
          image: baton
          args:
            - serve
            - $(MODEL)
            - --quantization=$(QUANTIZATION)
            - --kv-transfer-config.kv_role=kv_consumer
            - --host=0.0.0.0
            - --port=8000
            - --drain-timeout=120
            - --log-format=json
          envFrom:
            - configMapRef: {name: baton}
            - secretRef: {name: baton}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # A worker answers nothing until it has loaded. This allows 30 minutes.
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {cpu: "2", memory: 8Gi}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-workers
spec:  # A worker trusts whoever can call it, so only Baton's own pods may.
  podSelector:
    matchLabels: {app: baton}
    matchExpressions:
      - {key: role, operator: In, values: [prefill, decode]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: baton}
