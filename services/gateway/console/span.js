import { counted, tail } from './format.js';
import { members } from './json.js';
import { subjectOf, waitInWords } from './outages.js';
import { Outline } from './outline.js';
import { isPending, verdict } from './status.js';
import { larger, NOTHING } from './usage.js';

/**
 * @import {Approval, FileInfo} from './types.js'
 * @import {Wait} from './outages.js'
 * @import {State, Status} from './status.js'
 * @import {Spend} from './usage.js'
 * @typedef {{kind: 'text' | 'reasoning', agent: string, text: string, bytes: number}} Speech
 * @typedef {Speech | {kind: 'notice' | 'problem', text: string} | {kind: 'calls', calls: Span[]}} Entry
 */

const EXCERPT = 160;
/** @type {Record<string, string>} */
const NEEDS = {
  APPROVAL_KIND_QUESTION: 'Waiting for an answer',
  APPROVAL_KIND_CALLER: 'Waiting for the caller’s result',
  APPROVAL_KIND_OUTCOME_UNKNOWN: 'Outcome unknown; waiting for a person',
};

/** One row of a run: the lead or a call. A call that starts a sub-agent is also that sub-agent's branch. */
export class Span extends Outline {
  /** @type {'agent' | 'call' | 'handoff'} */
  kind = 'call';
  description = '';
  argumentsJson = '';
  /** @type {string | undefined} */
  result;
  /** @type {FileInfo[] | undefined} Those of its result, or of the lead's answer. */
  files;
  problem = '';
  /** @type {Status | undefined} */
  outcome;
  /** @type {number | undefined} */
  end;
  /** @type {Approval | undefined} The call's latest. */
  approval;
  /** @type {{from: number, to?: number} | undefined} When it waited for a person. */
  held;

  // The rest is an agent's.
  begun = false;
  background = false;
  remote = false;
  /** Its call was made in the run that this one retries. */
  inherited = false;
  model = '';
  inStep = false;
  retrying = false;
  /** @type {Entry[]} */
  transcript = [];
  /** @type {Speech | undefined} The text of the current step. */
  speech;
  /** @type {Speech | undefined} */
  reasoning;
  /** @type {Set<Span>} */
  openCalls = new Set();
  openTasks = 0;
  /** @type {Wait[]} Every outage that it has waited out, or still does. */
  waits = [];
  /** @type {Map<string, Wait>} By subject. */
  openWaits = new Map();
  /** Pending approvals, of its own calls and of all below it. */
  ownApprovals = 0;
  approvalsBelow = 0;
  /** @type {Spend | undefined} What its events and those of its sub-agents report. */
  reportedSpend;
  /** @type {Spend | undefined} The lead's, from `GetRun`. It includes steps that still wait for their calls. */
  storedSpend;

  /** @param {string} name @param {number} start */
  constructor(name, start) {
    super();
    this.name = name;
    this.start = start;
  }

  get spend() {
    return this.storedSpend && !this.outcome
      ? larger(this.storedSpend, this.reportedSpend ?? NOTHING)
      : this.reportedSpend;
  }

  get awaitsPerson() {
    return !!this.approval && isPending(this.approval);
  }

  /** @returns {Wait | undefined} An agent's oldest open wait, or the one for a call's tool. */
  get outage() {
    if (this.outcome) return undefined;
    if (this.kind === 'agent') return this.openWaits.values().next().value;
    return this.parent?.openWaits.get(subjectOf({ kind: 'WAIT_KIND_TOOL', name: this.name }));
  }

  get isWriting() {
    return this.inStep && !this.outcome && !!this.speech?.text && !this.openCalls.size && !this.outage;
  }

  /** @returns {State} */
  get state() {
    if (this.outcome) return this.outcome.state;
    if (this.awaitsPerson || this.ownApprovals || this.outage) return 'waiting';
    return this.kind === 'agent' && !this.begun ? 'queued' : 'running';
  }

  /** What it was asked, in one line. */
  get summary() {
    if (this.kind === 'handoff') return '';
    if (this.kind === 'agent') return this.description.slice(0, EXCERPT);
    const brief = this.argumentsJson.length > 2000 ? undefined : members(this.argumentsJson);
    return (brief?.map(({ name, value }) => `${name}: ${value}`).join(', ') ?? this.argumentsJson).slice(0, EXCERPT);
  }

  /** What it is doing, why it waits or how it ended, in one line. */
  get activity() {
    if (this.outcome) return this.problem.slice(0, EXCERPT) || this.#lastWords(this.outcome);
    if (this.awaitsPerson) return NEEDS[this.approval?.kind ?? ''] ?? 'Waiting for approval';
    if (this.ownApprovals) return `Waiting for a person to decide ${counted(this.ownApprovals, 'call')}`;
    if (this.outage) return waitInWords(this.outage);
    if (this.kind !== 'agent') return 'Running';
    if (!this.begun) return this.#reasonNotBegun();
    if (this.isWriting) return tail(this.speech?.text ?? '', EXCERPT);
    if (this.openCalls.size || (!this.inStep && this.openTasks)) return this.#awaitedWork();
    if (this.remote) return 'Waiting for the remote deployment';
    if (this.reasoning) return 'Thinking';
    return this.retrying ? `Waiting to retry ${this.model}` : `Waiting for ${this.model || 'the model'}`;
  }

  /** Who settled its approval, and how. */
  get decision() {
    if (!this.approval || this.awaitsPerson) return '';
    const { decidedBy, argumentsJson } = this.approval.decision ?? {};
    return `${verdict(this.approval).label} by ${decidedBy}${argumentsJson === undefined ? '' : ', with edited arguments'}`;
  }

  /** @param {Status} outcome */
  #lastWords(outcome) {
    if (this.kind === 'handoff') return this.description;
    const words = outcome.label === 'Done' && (this.kind === 'agent' ? this.speech?.text : this.result);
    return words ? words.slice(0, EXCERPT) : outcome.label;
  }

  #reasonNotBegun() {
    if (!this.parent) return 'Waiting for its turn';
    return this.background ? 'Waiting for a background slot' : 'Waiting for a worker';
  }

  #awaitedWork() {
    const [first] = this.openCalls;
    const people = this.approvalsBelow ? `; ${counted(this.approvalsBelow, 'approval')} pending` : '';
    if (this.openTasks && (!first || first.kind === 'agent' || first.name === 'agent_await')) {
      return `Waiting for ${counted(this.openTasks, 'sub-agent')}${people}`;
    }
    return `Waiting for ${this.openCalls.size === 1 ? first.name : counted(this.openCalls.size, 'call')}${people}`;
  }
}
