BEGIN TRANSACTION;
CREATE TABLE schedules (name TEXT PRIMARY KEY, document TEXT);
INSERT INTO "schedules" VALUES('nightly','{"name": "nightly", "cron": "@daily", "timezone": "Etc/UTC", "folder": "/project", "arguments": ["job.py", "--provider", "sim"], "settings": {}, "created": 1798175044.9800413, "handled_until": 1798175044.9800413, "notify": null, "tries": []}');
COMMIT;
PRAGMA user_version = 1;
