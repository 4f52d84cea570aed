/** When a kernel has died, fetch its report from the server and show it under the cell that was running. */

import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import type { ICodeCellModel } from '@jupyterlab/cells';
import { URLExt } from '@jupyterlab/coreutils';
import { INotebookTracker, type NotebookPanel } from '@jupyterlab/notebook';
import { ServerConnection } from '@jupyterlab/services';

import { listenForRerun } from './rerun';

/** What ipytriage/blackbox/server.py sends for each death. */
interface Death {
  id: string;
  cell_id: string | null;
  source: string | null;
  data: Record<string, string>;
}

function cellOf(panel: NotebookPanel, death: Death): ICodeCellModel | undefined {
  const cells = [...(panel.model?.cells ?? [])].filter(cell => cell.type === 'code') as ICodeCellModel[];
  // Old notebook formats do not save cells' ids.
  return (
    cells.find(cell => cell.id === death.cell_id) ??
    cells.find(cell => cell.sharedModel.getSource() === death.source)
  );
}

async function showDeaths(panel: NotebookPanel, kernelId: string, server: ServerConnection.ISettings) {
  const url = URLExt.join(server.baseUrl, 'ipytriage', 'black-box', kernelId);
  const response = await ServerConnection.makeRequest(url, {}, server);
  if (!response.ok) {
    return; // The server extension is off, or the kernel is on another machine.
  }
  for (const death of (await response.json()) as Death[]) {
    const cell = cellOf(panel, death);
    if (cell) {
      const metadata = { ipytriage: { kind: 'report' } };
      cell.outputs.add({ output_type: 'display_data', data: death.data, metadata });
      await ServerConnection.makeRequest(URLExt.join(url, death.id), { method: 'DELETE' }, server);
    }
  }
}

function watch(panel: NotebookPanel, server: ServerConnection.ISettings): void {
  listenForRerun(panel);
  const context = panel.sessionContext;
  let kernelId: string | undefined; // The session forgets a kernel that stays dead, so its id is kept.
  let queue = Promise.resolve(); // Requests run one at a time, so that no death is shown twice.

  const look = () => {
    const id = (kernelId = context.session?.kernel?.id ?? kernelId);
    if (id) {
      queue = queue.then(() => showDeaths(panel, id, server)).catch(console.warn);
    }
  };
  context.statusChanged.connect((_, status) => {
    if (status === 'autorestarting' || status === 'dead') {
      look();
    }
  });
  // The kernel may also have died while the page was closed, or while the connection was down.
  context.connectionStatusChanged.connect((_, status) => {
    if (status === 'connected') {
      void panel.context.ready.then(look);
    }
  });
}

export const blackBox: JupyterFrontEndPlugin<void> = {
  id: 'ipytriage:black-box',
  description: 'Shows why a kernel died under the cell that was running, and can run that cell again.',
  autoStart: true,
  requires: [INotebookTracker],
  activate: (app, tracker: INotebookTracker) => {
    const server = app.serviceManager.serverSettings;
    tracker.forEach(panel => watch(panel, server));
    tracker.widgetAdded.connect((_, panel) => watch(panel, server));
  },
};
