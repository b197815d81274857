// Folds a run's events into a tree. An event touches one branch and its ancestors, however large the run is.

import { parseObject } from './json.js';
import { endedWaitInWords, subjectOf } from './outages.js';
import { Span } from './span.js';
import { ending, isPending, RUN_STATES } from './status.js';
import { NOTHING, plus, spendOf } from './usage.js';

/**
 * @import {Approval, Delta, Failure, FileInfo, Run, RunEvent, Subagent, Usage} from './types.js'
 * @import {Wait} from './outages.js'
 * @import {Entry, Speech} from './span.js'
 * @import {Status} from './status.js'
 */

const DONE = ending('FINISH_REASON_STOP');
const CANCELLED = ending('FINISH_REASON_ABORTED');
const FAILED = ending('FINISH_REASON_ERROR');
const SHORTENED = 'The conversation was shortened to fit the model';
const encoder = new TextEncoder();

export class RunModel {
  lastEvent = 0;
  tasks = 0;
  endedTasks = 0;
  /** Counts the events that may have changed its files. None says so, and even a call that fails may have. */
  fileChanges = 0;
  /** @type {Map<string, Approval>} */
  approvals = new Map();
  /** @type {Set<string>} Who has decided any of its approvals. */
  deciders = new Set();
  /** @type {Set<Wait>} Those of all its agents. The events have every one, and `Run.waits` only the first 100. */
  openWaits = new Set();
  /** @type {Set<Span | Entry>} What a view has yet to draw. */
  changed = new Set();
  /** @type {Map<string, Span>} */
  #calls = new Map();
  #paused = false;

  /** @param {Run} run */
  constructor(run) {
    this.run = run;
    this.time = Date.parse(run.createdAt);
    this.lead = new Span(run.agent, this.time);
    this.lead.kind = 'agent';
  }

  get isOver() {
    return !!this.lead.outcome;
  }

  get status() {
    if (this.lead.outcome) return this.lead.outcome;
    if (this.#paused) return RUN_STATES.RUN_STATE_PAUSED;
    return this.lead.begun || this.run.state !== 'RUN_STATE_QUEUED'
      ? RUN_STATES.RUN_STATE_RUNNING
      : RUN_STATES.RUN_STATE_QUEUED;
  }

  /** The right edge of the timeline. */
  get now() {
    return this.isOver || this.run.finishedAt ? this.time : Math.max(this.time, Date.now());
  }

  /** @param {RunEvent} event */
  take(event) {
    if (event.number) {
      this.lastEvent = event.number;
      if (event.time) this.time = Math.max(this.time, Date.parse(event.time));
    }
    const at = event.time ? Date.parse(event.time) : this.time;
    const branch = this.#branch(event.subagent, at);
    this.changed.add(branch);
    if (event.stepStart || event.toolDone || event.toolError || event.runDone) this.fileChanges += 1;
    if (event.textDelta) this.#stream(this.#speech(branch), event.textDelta);
    else if (event.reasoningDelta) this.#reason(branch, event.reasoningDelta);
    else if (event.textDone) this.#say(this.#speech(branch), event.textDone.text ?? '');
    else if (event.stepStart) this.#beginStep(branch, event.stepStart);
    else if (event.stepDone) this.#endStep(branch, event.stepDone);
    else if (event.toolStart) this.#openCall(branch, event.toolStart, at);
    else if (event.toolDone) this.#closeCall(branch, event.toolDone, at);
    else if (event.toolError) this.#closeCall(branch, event.toolError, at);
    else if (event.approvalRequested) this.#track(branch, event.approvalRequested, at);
    else if (event.approvalDecided) this.#track(branch, event.approvalDecided, at);
    else if (event.taskStart) Object.assign(branch, { begun: true, start: at, remote: !!event.taskStart.remote });
    else if (event.taskDone) this.#endBranch(branch, event.taskDone, at);
    else if (event.runDone) this.#endRun(event.runDone, at);
    else if (event.runPaused || event.runResumed) this.#paused = !!event.runPaused;
    else if (event.handoff) this.#handOff(branch, event.handoff);
    else if (event.providerRetry) this.#retry(branch, event.providerRetry);
    else if (event.waitStart) this.#beginWait(branch, event.waitStart, at);
    else if (event.waitDone) this.#endWait(branch, subjectOf(event.waitDone), at, event.waitDone.answered);
    else if (event.error) this.#fail(branch, event.error);
    else if (event.agentDrift) this.#note(branch, `The definition of ${event.agentDrift.agent} changed`);
    else if (event.contextCompacted) this.#note(branch, event.contextCompacted.notice ?? SHORTENED);
  }

  /** @param {Subagent | undefined} place @param {number} at @returns {Span} */
  #branch(place, at) {
    if (!place) return this.lead;
    const { toolCallId, name, description } = place;
    const span = this.#calls.get(toolCallId) ?? this.#inherit(this.#branch(place.parent, at), toolCallId, at);
    if (!span.begun) this.#makeBranch(span, name, description);
    return span;
  }

  /**
   * A background task that goes on in a retry. Its call ended in the earlier run, so it is not open in this one.
   * @param {Span} parent @param {string} toolCallId @param {number} at
   */
  #inherit(parent, toolCallId, at) {
    const span = this.#openCall(parent, { toolCallId }, at);
    parent.openCalls.delete(span);
    this.changed.add(parent);
    return Object.assign(span, { inherited: true, background: true });
  }

  /** @param {Span} span @param {string} name @param {unknown} description */
  #makeBranch(span, name, description) {
    span.name = name;
    if (typeof description === 'string') span.description = description;
    if (span.kind === 'agent' || !span.parent) return;
    span.kind = 'agent';
    span.parent.openTasks += 1;
    this.tasks += 1;
  }

  /** @param {Span} branch @param {{agent: string, model?: string}} step */
  #beginStep(branch, { agent, model = '' }) {
    Object.assign(branch, {
      name: agent,
      model,
      begun: true,
      inStep: true,
      retrying: false,
      speech: undefined,
      reasoning: undefined,
    });
  }

  /** @param {Span} branch @param {{usage?: Usage}} step */
  #endStep(branch, { usage }) {
    branch.inStep = false;
    // A step has none if its model call never finished, or did so in the run that this one retries.
    if (usage) this.#charge(branch, spendOf(usage));
  }

  /** @param {Span} branch @param {Speech['kind']} kind */
  #newSpeech(branch, kind) {
    const speech = { kind, agent: branch.name, text: '', bytes: 0 };
    branch.transcript.push(speech);
    return speech;
  }

  /** @param {Span} branch */
  #speech(branch) {
    return (branch.speech ??= this.#newSpeech(branch, 'text'));
  }

  /** @param {Speech} speech @param {string} text */
  #say(speech, text) {
    speech.text = text;
    this.changed.add(speech);
  }

  /**
   * A resumed stream may send again what an earlier one did. After a gap, `text_done` brings the whole.
   * @param {Speech} speech @param {Delta} delta
   */
  #stream(speech, { text = '', offset = 0 }) {
    if (offset > speech.bytes) return;
    const kept =
      offset === speech.bytes ? speech.text : new TextDecoder().decode(encoder.encode(speech.text).subarray(0, offset));
    speech.bytes = offset + encoder.encode(text).length;
    this.#say(speech, kept + text);
  }

  /** @param {Span} branch @param {Delta} delta */
  #reason(branch, { text = '' }) {
    branch.reasoning ??= this.#newSpeech(branch, 'reasoning');
    this.#say(branch.reasoning, branch.reasoning.text + text);
  }

  /** @param {Span} branch @param {{reason?: string, model?: string}} retry */
  #retry(branch, { reason = '', model = branch.model }) {
    for (const partial of [branch.speech, branch.reasoning]) if (partial) this.#say(partial, '');
    Object.assign(branch, { model, retrying: true, speech: undefined, reasoning: undefined });
    this.#note(branch, `Trying ${model} again: ${reason}`);
  }

  /** @param {Span} branch @param {NonNullable<RunEvent['waitStart']>} start @param {number} at */
  #beginWait(branch, start, at) {
    const { reason = '', since, until } = start;
    const subject = subjectOf(start);
    const wait = { branch, subject, reason, since: Date.parse(since), until: Date.parse(until), from: at };
    branch.waits.push(wait);
    branch.openWaits.set(subject, wait);
    this.openWaits.add(wait);
    for (const call of branch.openCalls) this.changed.add(call);
  }

  /** @param {Span} branch @param {string} subject @param {number} at */
  #endWait(branch, subject, at, answered = false) {
    const wait = branch.openWaits.get(subject);
    if (!wait) return;
    wait.to = at;
    branch.openWaits.delete(subject);
    branch.retrying = false;
    this.openWaits.delete(wait);
    for (const call of branch.openCalls) this.changed.add(call);
    this.#note(branch, endedWaitInWords(wait, at, answered));
  }

  /** @param {Span} branch @param {NonNullable<RunEvent['toolStart']>} start @param {number} at */
  #openCall(branch, { toolCallId, toolName = '', argumentsJson = '' }, at) {
    const call = new Span(toolName, at);
    call.argumentsJson = argumentsJson;
    this.#calls.set(toolCallId, call);
    branch.add(call);
    branch.openCalls.add(call);
    const last = branch.transcript.at(-1);
    if (last?.kind === 'calls') {
      last.calls.push(call);
      this.changed.add(last);
    } else {
      branch.transcript.push({ kind: 'calls', calls: [call] });
    }
    // A task that waits for a slot has no events of its own yet.
    const task = toolName === 'task' ? parseObject(argumentsJson) : undefined;
    if (typeof task?.agent === 'string') {
      this.#makeBranch(call, task.agent, task.description);
      call.background = task.background === true;
    }
    return call;
  }

  /**
   * @param {Span} branch @param {{toolCallId: string, result?: string, files?: FileInfo[], error?: Failure}} end
   * @param {number} at
   */
  #closeCall(branch, { toolCallId, result = '', files, error }, at) {
    const call = this.#calls.get(toolCallId);
    if (!call) return;
    branch.openCalls.delete(call);
    this.changed.add(call);
    if (!error) call.result = result;
    call.files = files;
    // A background task outlives the call that started it.
    if (call.outcome || (call.kind === 'agent' && !error)) return;
    if (error) call.problem = error.message ?? '';
    this.#end(call, !error ? DONE : error.code === 'CANCELLED' ? CANCELLED : FAILED, at);
  }

  /** @param {Span} branch @param {Approval} approval @param {number} at */
  #track(branch, approval, at) {
    const before = this.approvals.size;
    if (isPending(approval)) this.approvals.set(approval.id, approval);
    else this.approvals.delete(approval.id);
    if (approval.decision?.decidedBy) this.deciders.add(approval.decision.decidedBy);
    const added = this.approvals.size - before;
    branch.ownApprovals += added;
    for (let above = branch.parent; above; above = above.parent) {
      above.approvalsBelow += added;
      this.changed.add(above);
    }
    const call = this.#calls.get(approval.toolCallId);
    if (!call) return;
    call.approval = approval;
    // An edit that went straight to the guardrails is empty.
    call.argumentsJson = approval.decision?.argumentsJson || call.argumentsJson;
    call.held = { from: call.held?.from ?? at, to: isPending(approval) ? undefined : at };
    this.changed.add(call);
  }

  /** @param {Span} branch @param {NonNullable<RunEvent['handoff']>} handoff */
  #handOff(branch, { from, to, toolCallId }) {
    branch.name = to;
    const call = this.#calls.get(toolCallId);
    if (call)
      this.changed.add(
        Object.assign(call, { kind: 'handoff', name: `${from} → ${to}`, description: `Handed off to ${to}` }),
      );
  }

  /** @param {Span} branch @param {string} text */
  #note(branch, text) {
    branch.transcript.push({ kind: 'notice', text });
  }

  /** @param {Span} branch @param {Failure} error */
  #fail(branch, { code, message }) {
    branch.problem = `${code}: ${message}`;
    branch.transcript.push({ kind: 'problem', text: branch.problem });
  }

  /** @param {Span} branch @param {import('./usage.js').Spend} spend */
  #charge(branch, spend) {
    branch.reportedSpend = plus(branch.reportedSpend ?? NOTHING, spend);
    this.changed.add(branch);
    if (branch.parent) this.#charge(branch.parent, spend);
  }

  /** @param {Span} branch @param {{finishReason?: string, usage?: Usage}} end @param {number} at */
  #endBranch(branch, { finishReason, usage }, at) {
    // The total also covers what no step reported, such as summaries and a remote agent's work.
    const total = spendOf(usage);
    this.#charge(branch, plus(total, branch.reportedSpend ?? NOTHING, -1));
    branch.reportedSpend = total;
    this.#end(branch, ending(finishReason), at);
  }

  /** @param {Run} run @param {number} at */
  #endRun(run, at) {
    this.run = run;
    this.lead.files = run.files;
    this.approvals.clear();
    if (run.error && !this.lead.problem) this.#fail(this.lead, run.error);
    this.#endBranch(this.lead, run, at);
  }

  /** @param {Span} span @param {Status} outcome @param {number} at */
  #end(span, outcome, at) {
    if (!span.outcome && span.kind === 'agent' && span.parent) {
      span.parent.openTasks -= 1;
      this.endedTasks += 1;
      this.changed.add(span.parent);
    }
    this.changed.add(Object.assign(span, { outcome, end: at }));
    for (const subject of span.openWaits.keys()) this.#endWait(span, subject, at);
    // Nothing outlives its parent, but a task that never began or was abandoned has no last event.
    for (const child of span.children) if (!child.outcome) this.#end(child, CANCELLED, at);
  }
}
