// The public API's JSON, as far as the console reads it. A field with its default value is absent.

/**
 * @typedef {{code?: string, message?: string}} Failure
 * @typedef {{inputTokens?: string, outputTokens?: string, costUsd?: number, estimatedCalls?: number}} Usage
 * @typedef {{name: string, toolCallId: string, description?: string, parent?: Subagent}} Subagent
 * @typedef {{text?: string, offset?: number}} Delta
 * @typedef {{name: string, id?: string, size?: number, path?: string}} FileInfo
 * @typedef {{name: string, size: number, data: string}} NewFile Its `data` is base64.
 * @typedef {{content?: string, files?: FileInfo[]}} Message
 */

/**
 * @typedef {object} Agent
 * @property {string} name
 * @property {string} [description]
 * @property {string} [model]
 * @property {string[]} [tools]
 * @property {string[]} [subagents]
 * @property {string[]} [handoffs]
 * @property {boolean} [remote]
 * @property {boolean} [entry]
 * @property {boolean} [startable]
 */

/**
 * @typedef {object} Approval
 * @property {string} id
 * @property {string} runId
 * @property {string} kind
 * @property {string} state
 * @property {string} agent
 * @property {string[]} [subagentPath]
 * @property {string} toolCallId
 * @property {string} toolName
 * @property {string} [argumentsJson]
 * @property {string} [inputSchemaJson]
 * @property {{text?: string, options?: string[], allowFreeText?: boolean}} [question]
 * @property {string[]} [roles]
 * @property {string} createdAt
 * @property {string} [expiresAt]
 * @property {{note?: string, argumentsJson?: string, decidedBy?: string, decidedAt?: string}} [decision]
 * @property {string} [requestedBy]
 * @property {string} [user]
 * @property {boolean} [excludesRequester]
 * @property {boolean} [contentErased]
 * @property {boolean} [contentHidden]
 * @property {boolean} [openToRequester]
 */

/**
 * @typedef {'run' | 'approve' | 'inspect' | 'admin'} Scope
 * @typedef {{tenant: string, principal: string, scopes?: Scope[], roles?: string[]}} Identity
 */

/**
 * @typedef {object} Memory
 * @property {string} id
 * @property {string} slot
 * @property {string} scope
 * @property {string} createdAt
 * @property {string} [principal]
 * @property {string} [user]
 * @property {string} [sessionId]
 * @property {string} [text]
 */

/**
 * @typedef {object} Run
 * @property {string} id
 * @property {string} agent
 * @property {string} state
 * @property {string} createdAt
 * @property {string} [principal]
 * @property {string} [user]
 * @property {Record<string, string>} [metadata]
 * @property {string} [finishedAt]
 * @property {string} [sessionId]
 * @property {string} [finishReason]
 * @property {string} [agentName]
 * @property {string} [retryOf]
 * @property {string} [forkedFrom]
 * @property {FileInfo[]} [files]
 * @property {Usage} [usage]
 * @property {Failure} [error]
 * @property {(Message & {role: string})[]} [messages]
 */

/**
 * @typedef {object} RunEvent
 * @property {string} runId
 * @property {number} [number]
 * @property {string} [time]
 * @property {Subagent} [subagent]
 * @property {{agent: string, model?: string, input?: string}} [stepStart]
 * @property {Delta} [textDelta]
 * @property {Delta} [reasoningDelta]
 * @property {{text?: string}} [textDone]
 * @property {{toolCallId: string, toolName?: string, argumentsJson?: string}} [toolStart]
 * @property {{toolCallId: string, result?: string, files?: FileInfo[]}} [toolDone]
 * @property {{toolCallId: string, error?: Failure}} [toolError]
 * @property {Approval} [approvalRequested]
 * @property {Approval} [approvalDecided]
 * @property {{pendingApprovals?: Approval[], morePending?: number}} [runPaused]
 * @property {{}} [runResumed]
 * @property {{from: string, to: string, toolCallId: string}} [handoff]
 * @property {{reason?: string, model?: string}} [providerRetry]
 * @property {{agent: string}} [agentDrift]
 * @property {{usage?: Usage}} [stepDone]
 * @property {Failure} [error]
 * @property {Run} [runDone]
 * @property {{background?: boolean, remote?: boolean}} [taskStart]
 * @property {{finishReason?: string, usage?: Usage}} [taskDone]
 * @property {{notice?: string}} [contextCompacted]
 * @property {{kind?: string, name?: string, reason?: string, since: string, until: string}} [waitStart]
 * @property {{kind?: string, name?: string, answered?: boolean}} [waitDone]
 */

/**
 * @typedef {object} UsageTotals
 * @property {string} [inputTokens]
 * @property {string} [outputTokens]
 * @property {number} [costUsd]
 * @property {string} [modelCalls]
 * @property {string} [estimatedCalls]
 * @property {string} [callsWithoutTokens]
 * @property {string} [callsWithoutCost]
 */

/**
 * @typedef {'agent' | 'model' | 'principal' | 'user' | 'tenant'} Dimension
 * @typedef {Partial<Record<Dimension | 'day', string>> & {totals?: UsageTotals}} UsageRow
 */

/**
 * @typedef {object} Replies
 * @property {{agents?: Agent[]}} ListAgents
 * @property {{approvals?: Approval[], nextPageToken?: string}} ListApprovals
 * @property {{approval: Approval}} WatchApprovals
 * @property {{approval: Approval}} DecideApproval
 * @property {{runs?: Run[], nextPageToken?: string}} ListRuns
 * @property {{run: Run}} GetRun
 * @property {{run: Run}} StartRun
 * @property {{run: Run}} CancelRun
 * @property {{run: Run}} RetryRun
 * @property {{event: RunEvent}} StreamRun
 * @property {{event: RunEvent}} WatchRun
 * @property {{files?: FileInfo[], nextPageToken?: string}} ListFiles
 * @property {{memories?: Memory[], nextPageToken?: string}} ListMemories
 * @property {{deleted?: number}} DeleteMemories
 * @property {{rows?: UsageRow[], total?: UsageTotals, nextPageToken?: string}} GetUsage
 * @property {Identity} GetIdentity
 */

/**
 * What a view is opened with. `signal` aborts when the user leaves it.
 * @typedef {{path: string[], query: URLSearchParams, signal: AbortSignal}} Visit
 */

export {};
