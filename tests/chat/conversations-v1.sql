PRAGMA application_id = 1148470128;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE ditto_conversation_entries (
            owner TEXT, id TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (owner, id, key)
        );
INSERT INTO "ditto_conversation_entries" VALUES('','one','turn:0','{"id": "m1", "start": 0, "status": "finished", "runId": "chat-a1809c36e5c54bac898430a6588d9f45"}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','history','{"version": 1, "durableRuns": {"9c1daa93862048059b29a7aa868af486": [10, 13]}}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','message:0','{"role": "user", "content": "call look_up"}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','message:1','{"role": "assistant", "content": "One moment.", "metadata": {"actionRequests": [{"id": "c1-0", "name": "look_up", "arguments": {"order": 7}}]}}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','message:2','{"role": "tool", "content": "Order 7 has shipped.", "metadata": {"actionRequestId": "c1-0", "name": "look_up", "status": "success"}}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','part:0:0','{"id": "b715f2e622c64f24863390062b29be1c", "kind": "reasoning", "agent": "shop", "status": "success", "content": "A tool will know."}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','part:0:1','{"id": "656121527c684813b2947d4f6927e29e", "kind": "text", "agent": "shop", "status": "success", "content": "One moment."}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','part:0:2','{"id": "c1-0", "kind": "tool", "agent": "shop", "status": "success", "content": "Order 7 has shipped.", "call": {"id": "c1-0", "name": "look_up", "arguments": {"order": 7}}}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','message:3','{"role": "assistant", "content": "Result: Order 7 has shipped."}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','part:0:3','{"id": "0c362ced49c84f7a83267a2e01e14bcb", "kind": "text", "agent": "shop", "status": "success", "content": "Result: Order 7 has shipped."}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','turn:1','{"id": "m2", "start": 4, "status": "finished", "runId": "chat-d1553d0e713443a8bed9c65e4f8e3dd1"}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','message:4','{"role": "user", "content": [{"type": "media", "mediaType": "image/png", "data": "MTIz", "name": "a.png"}, {"type": "text", "text": "What is this?"}]}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','message:5','{"role": "assistant", "content": "I see image/png MTIz"}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','part:1:0','{"id": "a77fa51a7a2341a8b0e73a896fe0fed5", "kind": "text", "agent": "shop", "status": "success", "content": "I see image/png MTIz"}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','turn:2','{"id": "m3", "start": 6, "status": "failed", "runId": "chat-6cca2f3336b74037b455797833fdecb0", "error": {"code": "MODEL_DOWN", "message": "The agent could not finish (MODEL_DOWN). The server''s log says why."}}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','message:6','{"role": "user", "content": "flaky"}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','message:7','{"role": "assistant", "content": "Half an ans", "metadata": {"interrupted": true}}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','part:2:0','{"id": "d3143185622546d995ddce9249224eb6", "kind": "text", "agent": "shop", "status": "success", "content": "Half an ans"}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','turn:3','{"id": "m4", "start": 8, "status": "stopped", "runId": "chat-1609c84bfba242ed9e63f7b6002309c4"}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','message:8','{"role": "user", "content": "hang"}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','message:9','{"role": "assistant", "content": "Once upon", "metadata": {"interrupted": true}}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','part:3:0','{"id": "afffe11e507843c6a7d8a9b9ac84ef0d", "kind": "text", "agent": "shop", "status": "success", "content": "Once upon"}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','turn:4','{"id": "m5", "start": 10, "status": "paused", "runId": "chat-3eb27389c47742ec8e26e276847fdbc0"}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','message:10','{"role": "user", "content": "ask call refund"}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','message:11','{"role": "assistant", "content": "", "metadata": {"actionRequests": [{"id": "c11-0", "name": "clerk", "arguments": {"task": "call refund"}}]}}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','message:12','{"role": "tool", "content": "paused: This call is waiting for a person''s answer, and has not finished.", "metadata": {"actionRequestId": "c11-0", "name": "clerk", "status": "paused", "isError": true}}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','part:4:0','{"id": "c11-0", "kind": "tool", "agent": "shop", "status": "paused", "content": "paused: This call is waiting for a person''s answer, and has not finished.", "call": {"id": "c11-0", "name": "clerk", "arguments": {"task": "call refund"}}}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','part:4:1','{"id": "0407f705e21346baa5d6cd9df90a9a3d", "kind": "reasoning", "agent": "clerk", "within": "c11-0", "status": "success", "content": "A tool will know."}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','part:4:2','{"id": "1c5e9c176ccc4047a0eb837c22e57535", "kind": "text", "agent": "clerk", "within": "c11-0", "status": "success", "content": "One moment."}');
INSERT INTO "ditto_conversation_entries" VALUES('','one','part:4:3','{"id": "c11-0/c1-0", "kind": "tool", "agent": "clerk", "within": "c11-0", "status": "paused", "content": "", "call": {"id": "c1-0", "name": "refund", "arguments": {"order": 7}}, "approvalId": "742b9a448cb389468f87602f52a3da58"}');
CREATE TABLE ditto_conversations (
            owner TEXT, id TEXT, title TEXT, status TEXT, run_id TEXT, holder TEXT, stop_for TEXT,
            revision BIGINT NOT NULL, updated_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (owner, id)
        );
INSERT INTO "ditto_conversations" VALUES('','one','call look_up','paused','chat-3eb27389c47742ec8e26e276847fdbc0','e9dd552af9644b7e9eab2aee38c66dac',NULL,24,1.79828147649401569362e+09);
CREATE TABLE ditto_formats (name TEXT PRIMARY KEY, version INTEGER NOT NULL);
INSERT INTO "ditto_formats" VALUES('conversation store',1);
INSERT INTO "ditto_formats" VALUES('job queue',1);
CREATE TABLE ditto_jobs (
        run_id TEXT PRIMARY KEY REFERENCES ditto_runs ON DELETE CASCADE,
        driver TEXT NOT NULL, name TEXT NOT NULL, version TEXT, input TEXT NOT NULL,
        status TEXT NOT NULL, due_at DOUBLE PRECISION, changed_at DOUBLE PRECISION NOT NULL,
        wakes BIGINT NOT NULL DEFAULT 0, announce_at DOUBLE PRECISION,
        failures BIGINT NOT NULL DEFAULT 0, crashes BIGINT NOT NULL DEFAULT 0, progress BIGINT,
        stop_grace DOUBLE PRECISION, result TEXT, error TEXT, code TEXT
    );
INSERT INTO "ditto_jobs" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','caller','chat',NULL,'{}','paused',NULL,1798281476.512,0,NULL,0,0,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE ditto_run_entries (
        run_id TEXT NOT NULL REFERENCES ditto_runs ON DELETE CASCADE, key TEXT NOT NULL, value TEXT NOT NULL,
        PRIMARY KEY (run_id, key)
    );
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','run','{"call":"the plan ''agent shop''","version":null,"shape":null,"input":"ca436a3cc7738d63d5913bda8a10e08f","format":2,"seed":"9c1daa93862048059b29a7aa868af486","finished":false}');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','note:9c1daa93862048059b29a7aa868af486:4b6ff184cc80ab5e46504b9fd809c106','[[10,"476eff2ee547849c"]]');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','note:9c1daa93862048059b29a7aa868af486:de5f2cbf4c10a0d146f2a671aac363e8','["shop"]');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','graph:f7dbd5d0dbf03e5c8c9547e66ae6ae33.1','{"graph":"agent.sample","track":"9c1daa93862048059b29a7aa868af486","sequence":"9c1daa93862048059b29a7aa868af486","began":1,"lead":0.013,"optional":true,"outcome":"returned","ended":2}');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','step:fdbd33eb9bc6d3b7e5f7d8286a51d252','{"state":"succeeded","graph":"agent.sample","step":"sample","node":"INFER.REASONING.SAMPLE","idempotent":true,"at":1798281476.308573,"call":"f7dbd5d0dbf03e5c8c9547e66ae6ae33.1","output":{"executionId":"537b25b6-1a04-44f8-a402-d3aecae72dfe","node":"INFER.REASONING.SAMPLE","status":"success","output":{"message":{"role":"assistant","content":"","metadata":{"actionRequests":[{"id":"c11-0","name":"clerk","arguments":{"task":"call refund"}}]}},"finishReason":"action_request","actionRequests":[{"id":"c11-0","name":"clerk","arguments":{"task":"call refund"}}],"provider":"Model"}}}');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','note:9c1daa93862048059b29a7aa868af486:d46f96a2069bc13b436d1da98b8eea1c','[{"steps":2,"cost":0.0,"unpriced":2,"usage":{"inputTokens":1940,"outputTokens":36,"totalTokens":1976,"estimated":true}}]');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','note:9c1daa93862048059b29a7aa868af486:03fa888ad0db4b5c25281fc9ef49645b','[0]');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','note:9c1daa93862048059b29a7aa868af486:27cc64a201c1bd88bfb1cd11f0318088','[[{"c11-0":{"agent":"clerk"}}]]');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','graph:f4731f109acfcc9128bb6c1264aece32.1','{"graph":"agent shop","track":"9c1daa93862048059b29a7aa868af486","sequence":"9c1daa93862048059b29a7aa868af486","began":3,"lead":0.0,"kind":"gather","optional":true}');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','graph:3c5e45658234d4d838e99b8d171ac581.1','{"graph":"agent clerk","track":"f4731f109acfcc9128bb6c1264aece32.1/0","sequence":"f4731f109acfcc9128bb6c1264aece32.1/0","began":4,"lead":0.001,"kind":"plan","optional":true}');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','note:3c5e45658234d4d838e99b8d171ac581.1:4b6ff184cc80ab5e46504b9fd809c106','[[0,"4f53cda18c2baa0c"]]');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','note:3c5e45658234d4d838e99b8d171ac581.1:de5f2cbf4c10a0d146f2a671aac363e8','["clerk"]');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','graph:93e944e2d71eb37ef1b6342b7b76d3a4.1','{"graph":"agent.sample","track":"3c5e45658234d4d838e99b8d171ac581.1","sequence":"3c5e45658234d4d838e99b8d171ac581.1","began":5,"lead":0.014,"optional":true,"outcome":"returned","ended":6}');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','step:11ceb8ae7ae337925b86a52853a76213','{"state":"succeeded","graph":"agent.sample","step":"sample","node":"INFER.REASONING.SAMPLE","idempotent":true,"at":1798281476.3598454,"call":"93e944e2d71eb37ef1b6342b7b76d3a4.1","output":{"executionId":"aa1fdef0-995d-4ee0-9f32-23215d611e09","node":"INFER.REASONING.SAMPLE","status":"success","output":{"message":{"role":"assistant","content":"One moment.","metadata":{"actionRequests":[{"id":"c1-0","name":"refund","arguments":{"order":7}}]}},"finishReason":"action_request","actionRequests":[{"id":"c1-0","name":"refund","arguments":{"order":7}}],"provider":"Model"}}}');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','note:3c5e45658234d4d838e99b8d171ac581.1:d46f96a2069bc13b436d1da98b8eea1c','[{"steps":1,"cost":0.0,"unpriced":1,"usage":{"inputTokens":119,"outputTokens":18,"totalTokens":137,"estimated":true}}]');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','note:3c5e45658234d4d838e99b8d171ac581.1:03fa888ad0db4b5c25281fc9ef49645b','[0]');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','note:3c5e45658234d4d838e99b8d171ac581.1:27cc64a201c1bd88bfb1cd11f0318088','[[{"c1-0":{}}]]');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','graph:5c657059f9bba78052e237a95d679ed7.1','{"graph":"agent.actions","track":"3c5e45658234d4d838e99b8d171ac581.1","sequence":"3c5e45658234d4d838e99b8d171ac581.1","began":7,"lead":0.001,"optional":true}');
INSERT INTO "ditto_run_entries" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','step:1ae503c6463932aa1cb52c7cdf7c6861','{"state":"paused","graph":"agent.actions","step":"c1-0","node":"INTERACTION.ACT.TOOL","idempotent":false,"at":1798281476.40307,"call":"5c657059f9bba78052e237a95d679ed7.1","asked":{"742b9a448cb389468f87602f52a3da58":{"schema":{"$defs":{"_Decision":{"additionalProperties":false,"description":"The long form of an answer. One of another shape is refused when it is given.","properties":{"approved":{"title":"Approved","type":"boolean"},"reason":{"anyOf":[{"type":"string"},{"type":"null"}],"default":null,"title":"Reason"},"arguments":{"anyOf":[{"additionalProperties":true,"type":"object"},{"type":"null"}],"default":null,"title":"Arguments"}},"required":["approved"],"title":"_Decision","type":"object"}},"anyOf":[{"type":"boolean"},{"$ref":"#/$defs/_Decision"}]},"content":{"type":"approval","call":{"id":"c1-0","name":"refund","arguments":{"order":7}},"agent":["shop","clerk"],"within":["c11-0"]}}},"questions":{"742b9a448cb389468f87602f52a3da58":{"type":"approval","call":{"id":"c1-0","name":"refund","arguments":{"order":7}},"agent":["shop","clerk"],"within":["c11-0"]}}}');
CREATE TABLE ditto_runs (
        id TEXT PRIMARY KEY, status TEXT NOT NULL, owner TEXT, lapses_at REAL NOT NULL,
        created_at REAL NOT NULL, updated_at REAL NOT NULL
    ) WITHOUT ROWID;
INSERT INTO "ditto_runs" VALUES('chat-3eb27389c47742ec8e26e276847fdbc0','paused',NULL,1.79828148147800302505e+09,1.79828147609401798245e+09,1798281476.512);
CREATE TABLE ditto_schedules (
        driver TEXT, id TEXT, name TEXT NOT NULL, input TEXT NOT NULL, cron TEXT NOT NULL,
        timezone TEXT NOT NULL, next_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (driver, id)
    );
CREATE INDEX ditto_conversations_by_age ON ditto_conversations (owner, updated_at);
CREATE INDEX ditto_jobs_due ON ditto_jobs (driver, name, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX ditto_jobs_by_status ON ditto_jobs (status, changed_at);
CREATE INDEX ditto_jobs_to_announce ON ditto_jobs (driver, announce_at) WHERE announce_at IS NOT NULL;
CREATE TRIGGER ditto_wake_on_input AFTER INSERT ON ditto_run_entries FOR EACH ROW
    WHEN (substr(NEW.key, 1, 7) = 'answer:' OR substr(NEW.key, 1, 8) = 'message:') BEGIN 
    UPDATE ditto_jobs SET wakes = wakes + 1,
        due_at = CASE WHEN status IN ('paused', 'sleeping', 'unknown') THEN ((julianday('now') - 2440587.5) * 86400) ELSE due_at END,
        status = CASE WHEN status IN ('paused', 'sleeping', 'unknown') THEN 'queued' ELSE status END,
        announce_at = CASE WHEN driver <> 'sql' THEN ((julianday('now') - 2440587.5) * 86400) END
    WHERE driver <> 'caller' AND run_id = NEW.run_id; END;
CREATE TRIGGER ditto_wake_on_decision AFTER UPDATE OF owner ON ditto_runs FOR EACH ROW
    WHEN (substr(coalesce(NEW.owner, OLD.owner), 1, 4) <> 'job:') BEGIN 
    UPDATE ditto_jobs SET wakes = wakes + 1,
        due_at = CASE WHEN status IN ('paused', 'sleeping', 'unknown') THEN ((julianday('now') - 2440587.5) * 86400) ELSE due_at END,
        status = CASE WHEN status IN ('paused', 'sleeping', 'unknown') THEN 'queued' ELSE status END,
        announce_at = CASE WHEN driver <> 'sql' THEN ((julianday('now') - 2440587.5) * 86400) END
    WHERE driver <> 'caller' AND run_id = NEW.id; END;
COMMIT;
