# Every key, each with a value that is not its default.
runtime:
  timeoutMs: 1500
  maxTurns: 3
  graphConcurrency: 4
  loopMaxIterations: 5
  react:
    maxActionCalls: 0
    maxTotalTokens: 9000
  sandbox:
    timeoutMs: 250
    maxOutputBytes: 1024
shared:
  providers:
    my-llm:
      maxTokensField: max_tokens
      maxRetries: 5
      requestsPerMinute: 30
      dialect: {vendor: mistral, streamOptions: true}
      idleTimeoutMs: 7000
      options:
        user: Zoë
        thinking: {enabled: false, budget: 1e3}
workers:
  infer:
    generation: {maxTokens: 100, temperature: 0.5, topP: 0.9, topK: 40, stop: [END, "42"], seed: -7}
    constraints: {maxSteps: 6, maxTotalTokens: 800, timeoutMs: 2000}
    strategies:
      cot: {rounds: 3}
      long-cot: {rounds: 9}
      tot: {breadth: 4, depth: 5, beamWidth: 3}
      got: {breadth: 6, depth: 7}
      self-consistency: {candidates: 5}
    deliberate:
      mode: debate
      selectCount: 2
      generation: {maxTokens: 50, temperature: 0, topP: 1, topK: 2, stop: [], seed: 1}
  context:
    policy:
      maxInlineBytes: 2048
      maxItems: 12
      maxTokens: 4000
      duplicate: keep-first
      missingRemoval: reject
    cache: {ttlMs: 60000, keyPrefix: "app:"}
    localCache: {ttlMs: 30000, maxEntries: 10}
    queue: {maxPending: 8}
  memory:
    queryLimit: 20
    searchLimit: 2
  interaction:
    commands: {maxEntries: 7, maxOutputBytes: 700, maxErrorBytes: 70}
    webSearch: {timeoutMs: 4000, maxResponseBytes: 5000}
  retrieval:
    searchLimit: 3
    embedding: {batchSize: 16}
    hybrid: {candidateLimit: 30, rrfK: 10}
    rerank: {candidateLimit: 40}
