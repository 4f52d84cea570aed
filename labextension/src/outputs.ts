/** Keeps ipytriage's outputs up to date when the page is reloaded, and when their kernel goes away. */

import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import type { ICodeCellModel } from '@jupyterlab/cells';
import { INotebookTracker, type NotebookPanel } from '@jupyterlab/notebook';
import { type Kernel, KernelMessage } from '@jupyterlab/services';

const WIDGET = 'application/vnd.jupyter.widget-view+json';
const GONE = "This report's controls ended with its kernel. Run this cell again to get them back.";
const GONE_DATA = { 'text/plain': GONE, 'text/html': `<div class="ipt-kernel-gone">${GONE}</div>` };

type Data = KernelMessage.IDisplayDataMsg['content']['data'];

/** What ipytriage/views/display.py puts in an output's metadata. Older versions gave no id. */
interface Tag {
  kind: string;
  id?: string;
}

interface Output extends Tag {
  /** The id of the widget that it shows, which is also the id of that widget's comm. */
  widget?: string;
  replace(data: Data): void;
}

function* outputsOf(panel: NotebookPanel): Generator<Output> {
  for (const cell of panel.model?.cells ?? []) {
    const outputs = cell.type === 'code' ? (cell as ICodeCellModel).outputs : undefined;
    for (let index = 0; outputs && index < outputs.length; index++) {
      const output = outputs.get(index);
      const tag = output.metadata.ipytriage as Tag | undefined;
      if (tag) {
        const replace = (data: Data) => {
          if (JSON.stringify(data) !== JSON.stringify(output.data)) {
            outputs.set(index, { output_type: 'display_data', data, metadata: { ipytriage: { ...tag } } });
          }
        };
        const view = tag.kind === 'controls' ? (output.data[WIDGET] as { model_id?: string }) : undefined;
        yield { ...tag, widget: view?.model_id, replace };
      }
    }
  }
}

/** Applies a display update. JupyterLab does so itself only if this page ran the output's cell. */
function update(panel: NotebookPanel, id: string, data: Data): void {
  for (const output of outputsOf(panel)) {
    if (output.id === id) {
      output.replace(data);
    }
  }
}

/** Empties the chosen gauges, and puts a note in the place of the chosen controls. */
function clear(panel: NotebookPanel, isChosen: (output: Output) => boolean): void {
  const model = panel.model;
  const dirty = model?.dirty;
  for (const output of outputsOf(panel)) {
    if ((output.kind === 'gauge' || output.widget) && isChosen(output)) {
      output.replace(output.widget ? GONE_DATA : { 'text/plain': '', 'text/html': '' });
    }
  }
  // A notebook that was only opened must not ask to be saved. Its outputs are cleared again when it is reopened.
  if (model && !dirty) {
    model.dirty = false;
  }
}

/** Clears the controls whose widgets the kernel does not have, and returns the widgets of the others. */
async function checkControls(panel: NotebookPanel): Promise<string[]> {
  const kernel = panel.sessionContext.session?.kernel;
  const widgets = [...outputsOf(panel)].flatMap(output => output.widget ?? []);
  const reply = widgets.length ? await kernel?.requestCommInfo({ target_name: 'jupyter.widget' }) : undefined;
  if (reply?.content.status !== 'ok') {
    return [];
  }
  const comms = reply.content.comms;
  clear(panel, ({ widget }) => !!widget && widgets.includes(widget) && !(widget in comms));
  return widgets.filter(widget => widget in comms);
}

/** Asks a live report to send its saved copy again, since the notebook's file may lack the latest results. */
function askForSavedCopy(kernel: Kernel.IKernelConnection, widget: string): void {
  kernel.sendShellMessage(
    KernelMessage.createMessage<KernelMessage.ICommMsgMsg<'shell'>>({
      msgType: 'comm_msg',
      channel: 'shell',
      session: kernel.clientId,
      content: { comm_id: widget, data: { method: 'custom', content: { event: 'resend' } } },
    }),
  );
}

async function catchUp(panel: NotebookPanel): Promise<void> {
  await panel.context.ready;
  await panel.sessionContext.ready;
  const kernel = panel.sessionContext.session?.kernel;
  // The gauge of a cell that is still running comes back with its next update.
  clear(panel, output => !kernel || output.kind === 'gauge');
  if (kernel) {
    (await checkControls(panel)).forEach(widget => askForSavedCopy(kernel, widget));
  }
}

function onMessage(panel: NotebookPanel, message: KernelMessage.IMessage): void {
  if (KernelMessage.isUpdateDisplayDataMsg(message)) {
    const id = (message.content.metadata?.ipytriage as Tag | undefined)?.id;
    if (id) {
      update(panel, id, message.content.data);
    }
  } else if (KernelMessage.isErrorMsg(message) && message.content.ename === 'CellCrashed') {
    // The standby that took over may be older than a report, and then lacks that report's widgets.
    checkControls(panel).catch(console.warn);
  }
}

function watch(panel: NotebookPanel): void {
  const context = panel.sessionContext;
  // A request is cancelled if the kernel restarts meanwhile, and the next connection asks again.
  const look = () => void catchUp(panel).catch(console.warn);
  context.iopubMessage.connect((_, message) => onMessage(panel, message), panel);
  context.statusChanged.connect((_, status) => {
    if (status === 'restarting' || status === 'autorestarting' || status === 'dead') {
      clear(panel, () => true);
    }
  }, panel);
  context.kernelChanged.connect(look, panel);
  context.connectionStatusChanged.connect((_, status) => status === 'connected' && look(), panel);
  look();
}

export const outputs: JupyterFrontEndPlugin<void> = {
  id: 'ipytriage:outputs',
  description: "Saves a report's results after a reload, and removes its controls when its kernel is gone.",
  autoStart: true,
  requires: [INotebookTracker],
  activate: (_, tracker: INotebookTracker) => {
    tracker.forEach(watch);
    tracker.widgetAdded.connect((_, panel) => watch(panel));
  },
};
