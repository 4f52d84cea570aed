/** Commands that switch %%isolate on and off, and the loading of ipytriage for cells that need it. */

import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import type { Cell } from '@jupyterlab/cells';
import { INotebookTracker, type Notebook, NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';
import { LabIcon } from '@jupyterlab/ui-components';

import { isIsolated, setIsolated } from './magic';

const TOGGLE = 'ipytriage:toggle-isolate';

const shield = new LabIcon({
  name: 'ipytriage:shield',
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
    '<path class="jp-icon3" fill="#616161" fill-rule="evenodd" d="M12 2 3.5 5v6.5c0 5 3.5 8.7 8.5 10.5 ' +
    '5-1.8 8.5-5.5 8.5-10.5V5Zm0 2.2v15.6c3.9-1.6 6.4-4.5 6.4-8.3v-5Z"/></svg>',
});

/** Loads ipytriage unless it is loaded. If it is not installed, the cell's own error will say so. */
export function loadExtension(panel: NotebookPanel | undefined): void {
  panel?.sessionContext.session?.kernel?.requestExecute({
    code: "__import__('IPython').get_ipython().extension_manager.load_extension('ipytriage')",
    silent: true,
    store_history: false,
    stop_on_error: false,
  });
}

/** Focuses the active cell's editor, or the cell itself where the editor would end a selection of several. */
function focusSelection(notebook: Notebook | undefined): void {
  const cell = notebook?.activeCell;
  const isAlone = notebook?.widgets.every(other => other === cell || !notebook.isSelected(other));
  (isAlone && cell?.editor ? cell.editor : cell?.node)?.focus();
}

export const isolate: JupyterFrontEndPlugin<void> = {
  id: 'ipytriage:isolate',
  description: 'Switches %%isolate on and off for a cell.',
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette],
  activate: (app, tracker: INotebookTracker, palette: ICommandPalette | null) => {
    const activeIsIsolated = () => !!tracker.activeCell && isIsolated(tracker.activeCell);
    const isEnabled = () => tracker.activeCell?.model.type === 'code';

    const set = (on: boolean) => {
      const panel = tracker.currentWidget;
      if (!panel) {
        return;
      }
      const selected = (cell: Cell) => panel.content.isSelectedOrActive(cell);
      panel.content.widgets.filter(selected).forEach(cell => setIsolated(cell, on));
      if (on) {
        loadExtension(panel);
      }
    };

    app.commands.addCommand(TOGGLE, {
      label: 'Toggle %%isolate for the Cell',
      caption: 'Isolate this cell, so that a crash leaves the kernel alive',
      icon: args => (args.isPalette ? undefined : shield),
      isEnabled,
      isVisible: isEnabled,
      isToggled: activeIsIsolated,
      execute: args => {
        set(!activeIsIsolated());
        if (!args.isPalette) {
          // The toolbar's button takes the focus after this returns, and Shift+Enter would then press it again.
          queueMicrotask(() => focusSelection(tracker.currentWidget?.content));
        }
      },
    });
    app.commands.addCommand('ipytriage:isolate', {
      label: 'Isolate Selected Cells',
      isEnabled,
      execute: () => set(true),
    });
    app.commands.addCommand('ipytriage:stop-isolating', {
      label: 'Stop Isolating Selected Cells',
      isEnabled,
      execute: () => set(false),
    });
    for (const command of [TOGGLE, 'ipytriage:isolate', 'ipytriage:stop-isolating']) {
      palette?.addItem({ command, category: 'ipytriage', args: { isPalette: true } });
    }

    // The shield follows the active cell's text, whoever changes it.
    let watched: Cell['model'] | undefined;
    let shown = false;
    const refresh = () => {
      shown = activeIsIsolated();
      app.commands.notifyCommandChanged(TOGGLE);
    };
    const onEdit = () => shown !== activeIsIsolated() && refresh();
    const follow = () => {
      watched?.contentChanged.disconnect(onEdit);
      watched = tracker.activeCell?.model;
      watched?.contentChanged.connect(onEdit);
      refresh();
    };
    tracker.activeCellChanged.connect(follow);
    tracker.currentChanged.connect(follow);
    follow();

    // A restarted kernel has forgotten the extension. This request reaches it just ahead of the cell.
    NotebookActions.executionScheduled.connect((_, { notebook, cell }) => {
      if (isIsolated(cell)) {
        loadExtension(tracker.find(panel => panel.content === notebook));
      }
    });
  },
};
