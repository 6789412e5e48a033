BEGIN TRANSACTION;
CREATE TABLE schedules (name TEXT PRIMARY KEY, document TEXT);
INSERT INTO "schedules" VALUES('nightly','{"name": "nightly", "cron": "@daily", "timezone": "Etc/UTC", "folder": "/project", "arguments": ["job.py"], "settings": {"SSL_CERT_DIR": "/etc/ssl/certs", "CURL_CA_BUNDLE": "/etc/ssl/certs/ca-certificates.crt", "SSL_CERT_FILE": "/etc/ssl/certs/ca-certificates.crt", "REQUESTS_CA_BUNDLE": "/etc/ssl/certs/ca-certificates.crt", "DOCKER_HOST": "unix:///machine/no-engine", "AWS_ENDPOINT_URL": "http://127.0.0.1:9", "PODGUARD_PROVIDER": "runpod", "PODGUARD_IMAGE": "127.0.0.1:9/example/job:1", "PODGUARD_RUNPOD_PROXY_URL": "http://127.0.0.1:9/proxy/{pod}-{port}", "RUNPOD_API_BASE_URL": "http://127.0.0.1:9", "VAST_URL": "http://127.0.0.1:9"}, "created": 1798725631.3892367, "handled_until": 1798725631.3892367, "notify": null, "tries": []}');
COMMIT;
PRAGMA user_version = 1;
